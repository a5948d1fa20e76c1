"""Evaluation and calibration text: plain text or JSON Lines, in UTF-8."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fp4_moe_plugin.errors import InputError

MAX_BYTES = 2**28
# A record's text is these fields in this order, whatever their order and case in the file.
_FIELDS = (
    "text", "messages", "conversations", "instruction", "prompt", "question", "problem", "input", "content",
    "value", "completion", "response", "output", "answer", "solution",
)  # fmt: skip


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Numbered lines, without the empty ones."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB. Cut it down, for example with `head`.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise UnicodeError("it holds NUL bytes")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{path} is empty. Give a file with some text.")
    return lines


def parse_records(path: Path, lines: list[tuple[int, str]]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's object, with its keys in lower case."""
    for number, line in lines:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"Line {number} of {path} is not a JSON object. JSON Lines has one whole object a line.")
        yield number, _lower_keys(record)


def read_text(path: Path) -> str:
    lines = read_lines(path)
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json") and not lines[0][1].lstrip().startswith('{"'):
        return "\n".join(line for _, line in lines)
    texts: list[str] = []
    for number, record in parse_records(path, lines):
        if not record.keys() & set(_FIELDS):
            raise InputError(
                f'Line {number} of {path} has no text. Put it under "text", or one of: {", ".join(_FIELDS[1:])}.'
            )
        texts += _strings(record)
    return "\n".join(line for text in texts for line in text.replace("\r\n", "\n").split("\n") if line.strip())


def _lower_keys(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()}


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        yield from (string for item in value for string in _strings(item))
    elif isinstance(value, dict):
        fields = _lower_keys(value)
        yield from _strings(fields.get("text") or [fields.get(name) for name in _FIELDS])
