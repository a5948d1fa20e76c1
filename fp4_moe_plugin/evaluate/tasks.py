"""Task scores from lm-eval, against a running server."""

import http.client
import json
import os
import urllib.request
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from fp4_moe_plugin.display import require_extra
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.evaluate.questions import question_task
from fp4_moe_plugin.modeling.records import RECORD_SUFFIXES, unpacked

_CONCURRENT = 16


@dataclass(frozen=True)
class Score:
    task: str
    metric: str
    value: float
    stderr: float | None
    samples: int


def run_tasks(model: str, server: str, tasks: Sequence[str], limit: int | None) -> Iterator[Score]:
    """Yields each task's scores as soon as it is done.

    tasks: lm-eval's names, its YAML task files, or files of questions with numeric answers.
    """
    require_extra("lm_eval", "eval")
    base = server.rstrip("/").removesuffix("/completions").removesuffix("/v1")
    if not base.startswith(("http://", "https://")):
        base = f"http://{base}"
    specifications = {task: _task(task) for task in tasks}
    # Left to itself, lm-eval would send the user's OPENAI_API_KEY to whichever server this is.
    headers = {"Authorization": f"Bearer {os.environ.get('VLLM_API_KEY', 'none')}"}
    served = _served_model(base, model, headers)
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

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
    manager = TaskManager(
        include_defaults=any(isinstance(each, str) for each in specifications.values()),  # listing them takes seconds
        metadata={key: value for key, value in arguments.items() if key != "header"},
    )
    for task, specification in specifications.items():
        if isinstance(specification, str) and specification not in manager.all_tasks and not Path(task).is_file():
            raise InputError(f"{task} is not one of lm-eval's tasks, nor a file. `lm-eval ls tasks` lists them.")
    uses = Counter(_own_name(specification) for specification in specifications.values())
    taken = {name for name, count in uses.items() if count > 1}
    # One at a time, since lm-eval keeps only one of any two tasks with the same name.
    for task, specification in specifications.items():
        try:
            report = simple_evaluate(
                "local-completions",
                arguments,
                tasks=[specification],
                limit=limit,
                log_samples=False,
                task_manager=manager,
            )
        except Exception as error:  # a task file, its data, the tokenizer and the server each fail in their own way
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"lm-eval could not run {task} ({type(error).__name__}: {reason}). Check the task and the server's log."
            ) from None
        scores = list(_scores(report))
        yield from _with_distinct_names(scores, given=task, taken=taken)
        taken |= {score.task for score in scores}


def _scores(report: dict[str, Any]) -> Iterator[Score]:
    for task, results in report["results"].items():
        samples = report["n-samples"].get(task, {}).get("effective", 0)
        for metric, value in results.items():
            if (
                "," in metric and "_stderr," not in metric
            ):  # lm-eval's keys are `metric,filter` and `metric_stderr,filter`
                stderr = _number(results.get(metric.replace(",", "_stderr,", 1)))
                yield Score(task=task, metric=metric, value=value, stderr=stderr, samples=samples)


def _own_name(specification: str | dict[str, Any]) -> str:
    """The name that lm-eval will give a task, so far as it can be told before the task runs."""
    if isinstance(specification, dict):
        return specification["task"]
    if not Path(specification).is_file():
        return specification
    try:
        settings = yaml.load(Path(specification).read_bytes(), yaml.BaseLoader)  # which passes over `!function` tags
        return str(settings.get("group") or settings.get("task") or specification)
    except (yaml.YAMLError, AttributeError):  # lm-eval will say what is wrong with the file
        return specification


def _with_distinct_names(scores: list[Score], given: str, taken: set[str]) -> Iterator[Score]:
    """A score whose task's name is `taken` by another, as with a/test.jsonl and b/test.jsonl, is named as `given`."""
    is_group = len({score.task for score in scores}) > 1
    for score in scores:
        distinct = f"{given}: {score.task}" if is_group else given
        yield replace(score, task=distinct) if score.task in taken else score


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, float | int) else None


def _served_model(base: str, model: str, headers: dict[str, str]) -> dict[str, Any]:
    try:
        request = urllib.request.Request(f"{base}/v1/models", headers=headers)
        with urllib.request.urlopen(request, timeout=30) as reply:
            served = {str(entry["id"]): entry for entry in json.load(reply)["data"]}
    except (OSError, ValueError, KeyError, TypeError, http.client.HTTPException) as error:
        raise InputError(
            f"No vLLM server answers at {base} ({error}). "
            "Start one with fp4-moe serve, and put its key, if it has one, in VLLM_API_KEY."
        ) from None
    for entry in served.values():
        if any(name and Path(name).resolve() == Path(model).resolve() for name in (entry["id"], entry.get("root"))):
            return entry
    raise InputError(f"The server at {base} serves {', '.join(served)}, not {model}.")


def _task(task: str) -> str | dict[str, Any]:
    """What to give lm-eval: a name, the path of a YAML file, or the settings of a file of questions."""
    path = Path(task)
    if path.suffix.lower() in (".yaml", ".yml"):
        return str(path.resolve(strict=True))
    if unpacked(path).suffix.lower() in RECORD_SUFFIXES or path.is_file():
        return question_task(path)
    return task
