"""The files that hold text: plain UTF-8, JSON, JSON Lines, CSV and Parquet, compressed or not."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from fp4_moe_plugin.errors import InputError

MAX_BYTES = 2**28
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
RECORD_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, ".parquet")

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_BLANK = re.compile(r"\s*")


@dataclass(frozen=True)
class Record:
    """One JSON value, or one row of a table. `place` is where a message sends the user, such as "line 3"."""

    place: str
    value: Any


def unpacked(path: Path) -> Path:
    """The name that the file has once it is decompressed."""
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path


def field_name(key: str) -> str:
    """The name by which a field is known, whatever its case and the spaces around it."""
    return key.strip().lower()


def read_file(path: Path) -> str | list[Record]:
    """Plain text, with each line ending in a line feed, or else the file's records."""
    data = _read_bytes(path)
    suffix = unpacked(path).suffix.lower()
    if suffix == ".parquet":
        return list(_parquet_records(path, data))
    text = _decode(path, data)
    if suffix in CSV_SUFFIXES:
        return list(_csv_records(path, text))
    if suffix in JSON_SUFFIXES or _STARTS_AS_JSON.match(text):
        return list(_json_records(path, text))
    return text


def require_whole_characters(path: Path, record: Record, text: str) -> None:
    """Refuses half of a surrogate pair, which JSON can spell and no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{path}, {record.place}, holds half of a character (the lone surrogate {text[error.start]!a}). "
            "Repair or remove that record."
        ) from None


def _read_bytes(path: Path) -> bytes:
    compression = _COMPRESSIONS.get(path.suffix.lower())
    try:
        with path.open("rb") as file:
            data = pyarrow.input_stream(file, compression=compression).read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror or error}). Give a whole text file.") from None
    _check_size(path, len(data))
    return data


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} holds more than {MAX_BYTES >> 20} MiB. Give a part of it, such as its first records.")


def _decode(path: Path, data: bytes) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
        if "\0" in text:
            raise UnicodeError("it holds NUL bytes")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    if not text.strip():
        raise InputError(f"{path} is empty. Give a file with some text.")
    return text


def _json_records(path: Path, text: str) -> Iterator[Record]:
    """One value after another, which covers JSON Lines and JSON alike. A file that is one list holds its items."""
    decoder = json.JSONDecoder()
    start = len(text) - len(text.lstrip())
    line = 1 + text.count("\n", 0, start)
    is_first = True
    while start < len(text):
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, from line {line}, is not valid JSON ({error}). Repair that record.") from None
        gap = _BLANK.match(text, end)
        assert gap
        if is_first and gap.end() == len(text) and isinstance(value, list) and not is_chat(value):
            yield from (Record(f"record {number}", item) for number, item in enumerate(value, 1))
        else:
            yield Record(f"line {line}", value)
        line += text.count("\n", start, gap.end())
        start = gap.end()
        is_first = False


def is_chat(value: object) -> bool:
    """Whether it is a list of messages, each with a `role`, or with ShareGPT's `from`."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, dict) and {"role", "from"} & set(map(field_name, item)) for item in value)


def _csv_records(path: Path, text: str) -> Iterator[Record]:
    first_line = text.lstrip().partition("\n")[0]
    if unpacked(path).suffix.lower() == ".tsv":
        delimiter = "\t"
    else:
        delimiter = max(",;\t|", key=first_line.count)  # whichever the first row has most of
    csv.field_size_limit(MAX_BYTES)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    columns: list[str] = []
    try:
        for row in reader:
            if not "".join(row).strip():
                continue
            if not columns:
                columns = [field_name(name) or f"column {number}" for number, name in enumerate(row, 1)]
                name, count = Counter(columns).most_common(1)[0]
                if count > 1:
                    raise csv.Error(f"{count} columns are named {name!r}")
            elif "".join(row[len(columns) :]).strip():
                raise csv.Error(f"it has {len(row)} cells, and the first row {len(columns)}")
            else:
                yield Record(f"line {reader.line_num}", dict(zip(columns, row, strict=False)))
    except csv.Error as error:
        raise InputError(
            f"{path}, line {reader.line_num}, is not valid CSV ({error}). "
            "Name the columns in the first row, and quote each cell that holds a separator or a quote."
        ) from None


def _parquet_records(path: Path, data: bytes) -> Iterator[Record]:
    size = 0
    number = 0
    try:
        for batch in pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).iter_batches(batch_size=256):
            size += batch.nbytes
            _check_size(path, size)
            for row in batch.to_pylist():
                number += 1
                yield Record(f"row {number}", row)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}). Download or export it again.") from None
