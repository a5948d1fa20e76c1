"""A file of questions with numeric answers, as a task for lm-eval."""

import re
from decimal import Decimal
from pathlib import Path
from typing import Any

from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.modeling.records import Record, field_name, read_file, require_whole_characters, unpacked

# Commas only between thousands. A hyphen that follows a digit or a letter is no sign.
_NUMBER = r"(?:(?<!\w)-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3})?"


def question_task(path: Path) -> dict[str, Any]:
    """lm-eval's settings for a file of questions. A reply is right if its last number has the answer's value."""
    records = read_file(path)
    if isinstance(records, str) or not records:
        raise InputError(f'{path} holds no records. Give each a "question" and an "answer", as GSM8K has.')
    rows = [_row(path, record) for record in records]

    def dataset(**_: object) -> dict[str, Any]:
        from datasets import Dataset

        return {"test": Dataset.from_list(rows)}

    last_number = [{"function": "regex", "group_select": -1, "regex_pattern": _NUMBER}, {"function": "take_first"}]
    return {
        "task": unpacked(path).stem,
        "custom_dataset": dataset,
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": lambda row: f"Question: {row['question']}\nAnswer:",
        "doc_to_target": "result",
        "generation_kwargs": {"until": ["Question:"], "do_sample": False, "temperature": 0.0, "max_gen_toks": 256},
        "filter_list": [{"name": "last-number", "filter": last_number}],
        "process_results": lambda row, replies: {"exact_match": float(_value(replies[0]) == _value(row["result"]))},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }


def _row(path: Path, record: Record) -> dict[str, str]:
    fields = {field_name(key): value for key, value in record.value.items()} if isinstance(record.value, dict) else {}
    question = fields.get("question")
    if not isinstance(question, str) or fields.get("answer") is None:
        raise InputError(f'{path}, {record.place}, needs a "question" and an "answer", as GSM8K has.')
    require_whole_characters(path, record, question)
    result = str(fields["answer"]).rpartition("####")[2].strip().removesuffix(".").removesuffix("%")
    if _value(result) is None:
        raise InputError(
            f"{path}, {record.place}, has the answer {result[-40:]!r}, which is not a number such as 1,234.5. "
            'Give the number alone, or at the end after "####".'
        )
    return {"question": question, "result": result}


def _value(number: str) -> Decimal | None:
    return Decimal(number.replace(",", "").replace("$", "")) if re.fullmatch(_NUMBER, number) else None
