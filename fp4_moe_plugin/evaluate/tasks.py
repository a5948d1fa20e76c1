"""Task scores from lm-eval, against a running server."""

import json
import os
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fp4_moe_plugin.display import require_extra
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.text import parse_records, read_lines

_CONCURRENT = 16
_NUMBER = r"(-?[$0-9.,]{2,})|(-?[0-9]+)"


@dataclass(frozen=True)
class Score:
    task: str
    metric: str
    value: float
    stderr: float | None
    samples: int


def run_tasks(model: str, server: str, tasks: Sequence[str], limit: int | None) -> list[Score]:
    """tasks: lm-eval's names, its YAML task files, or JSON Lines files of questions with numeric answers."""
    require_extra("lm_eval", "eval")
    base = server.rstrip("/").removesuffix("/completions").removesuffix("/v1")
    base = base if base.startswith(("http://", "https://")) else f"http://{base}"
    chosen = [_task(task) for task in tasks]
    # Left to itself, lm-eval would send the user's OPENAI_API_KEY to whichever server this is.
    headers = {"Authorization": f"Bearer {os.environ.get('VLLM_API_KEY', 'none')}"}
    served = _served_model(base, model, headers)
    from lm_eval import simple_evaluate

    arguments = {
        "base_url": f"{base}/v1/completions",
        "model": served["id"],
        "max_length": served.get("max_model_len") or 2048,
        "tokenizer_backend": "huggingface",
        "tokenizer": model if Path(model).exists() or "/" in model else served.get("root", model),
        "num_concurrent": _CONCURRENT,
        "timeout": 3600,
        "header": headers,
    }
    try:
        report = simple_evaluate("local-completions", arguments, tasks=chosen, limit=limit, log_samples=False)
    except (KeyError, OSError) as error:
        raise InputError(f"lm-eval could not run {', '.join(tasks)}: {error}") from None
    return [
        Score(task, metric, value, _number(results.get(metric.replace(",", "_stderr,", 1))), count)
        for task, results in report["results"].items()
        for count in [report["n-samples"].get(task, {}).get("effective", 0)]
        for metric, value in results.items()
        if "," in metric and "_stderr," not in metric
    ]


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, float | int) else None


def _served_model(base: str, model: str, headers: dict[str, str]) -> dict[str, Any]:
    try:
        request = urllib.request.Request(f"{base}/v1/models", headers=headers)
        with urllib.request.urlopen(request, timeout=30) as reply:
            served = json.load(reply)["data"]
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"No vLLM server answers at {base} ({error}). "
            "Start one with fp4-moe serve, and put its key, if it has one, in VLLM_API_KEY."
        ) from None
    for entry in served:
        if any(name and Path(name).resolve() == Path(model).resolve() for name in (entry["id"], entry.get("root"))):
            return entry
    raise InputError(f"The server at {base} serves {', '.join(entry['id'] for entry in served)}, not {model}.")


def _task(task: str) -> str | dict[str, Any]:
    path = Path(task)
    if path.suffix.lower() in (".yaml", ".yml"):
        return str(path.resolve(strict=True))
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json") and not path.is_file():
        return task
    rows = []
    for number, record in parse_records(path, read_lines(path)):
        if not isinstance(record.get("question"), str) or not isinstance(record.get("answer"), str | int | float):
            raise InputError(f'Line {number} of {path} needs a "question" and an "answer", as GSM8K has.')
        answer = str(record["answer"])
        rows.append({"question": record["question"], "answer": answer, "result": answer.rpartition("####")[2].strip()})

    def dataset(**_: object) -> dict[str, Any]:
        from datasets import Dataset

        return {"test": Dataset.from_list(rows)}

    return {
        "task": path.stem,
        "custom_dataset": dataset,
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": lambda row: f"Question: {row['question']}\nAnswer:",
        "doc_to_target": "result",
        "generation_kwargs": {"until": ["Question:"], "do_sample": False, "temperature": 0.0, "max_gen_toks": 256},
        "filter_list": [
            {
                "name": "last-number",
                "filter": [
                    {"function": "regex", "group_select": -1, "regex_pattern": _NUMBER},
                    {"function": "take_first"},
                ],
            }
        ],
        "metric_list": [
            {
                "metric": "exact_match",
                "aggregation": "mean",
                "higher_is_better": True,
                "regexes_to_ignore": [",", r"\$", r"\.$"],
            }
        ],
    }
