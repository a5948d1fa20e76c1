"""Evaluation and calibration text: which parts of a file are text, and in what order."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.modeling.records import (
    CSV_SUFFIXES,
    Record,
    field_name,
    is_chat,
    read_file,
    require_whole_characters,
    unpacked,
)

# A record's text is these fields in this order, whatever their order in the file, and then any others by name.
_USUAL_FIELDS = """
    system system_prompt title text messages conversations instruction context passage document article prompt query
    question problem input reasoning reasoning_content thinking content value body sentence code completion response
    output chosen rejected answer solution summary
""".split()  # noqa: SIM905
_ORDER = {name: place for place, name in enumerate(_USUAL_FIELDS)}
# Fields that say something about the text, and are no part of it.
_LABEL = re.compile(
    r"(.*[_ -])?(u?u?ids?|idx|index|urls?|hash|date|timestamp|lang|language|licen[sc]es?|split|category|label|type)"
    r"|meta|metadata|source|dataset|dump|model|role|tags|(file_?)?path|file_?name|repo(_name)?|(created|updated)_at"
)
_NUMBER = re.compile(r"[-+]?[\d.,]+")
_PROSE_SUFFIXES = ("", ".txt", ".text", ".raw", ".tokens")
_INDENTED = re.compile(r"^(\t| {2})[ \t]*\S", re.MULTILINE)
_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Chat:
    """`messages` are for a chat template. `texts` is all that they say, whether a template shows it or not."""

    messages: list[dict[str, Any]]
    texts: list[str]


Passage = str | Chat


@dataclass(frozen=True)
class Text:
    """A file's text, in order. `notes` tell the user which fields were used, and which were not."""

    path: Path
    passages: list[Passage]
    notes: list[str]


def read_text(path: Path, fields: Sequence[str] = ()) -> Text:
    """The text in a file. `fields` are the records' fields to use, in order; by default, all that hold text."""
    content = read_file(path)
    if isinstance(content, str):
        if fields:
            raise InputError(f"{path} is plain text, which has no fields. Leave out --text-field.")
        return Text(path, passages=[_plain_text(path, content)], notes=[])
    chosen = [field_name(name) for name in fields]
    present = sorted({name for record in content for name, _ in _fields_of(record)})
    choose = f"Its fields are: {', '.join(present) or 'none'}. Choose among them with --text-field NAME."
    if absent := [name for name in chosen if name not in present]:
        raise InputError(f"{path} has no field {absent[0]!r}. {choose}")
    if unpacked(path).suffix.lower() in CSV_SUFFIXES and not chosen and _ORDER.keys().isdisjoint(present):
        raise InputError(f"The first row of {path} must name the columns, and names no usual one. {choose}")
    reader = _RecordReader(path, chosen)
    passages = [passage for record in content for passage in reader.passages(record)]
    if not passages:
        raise InputError(f"{path} has no text{' in that field' if chosen else ''}. {choose}")
    note = f"Fields used: {', '.join(reader.used)}."
    if reader.left_out:
        note += f" Left out: {', '.join(sorted(reader.left_out))}. --text-field NAME chooses others."
    return Text(path, passages, notes=[note])


def _plain_text(path: Path, text: str) -> str:
    """Prose loses its empty lines, which depend on how it was saved. In code they are part of the text."""
    if unpacked(path).suffix.lower() in _PROSE_SUFFIXES and not _INDENTED.search(text):
        return "\n".join(line for line in text.split("\n") if line.strip())
    return _trimmed(text)


def _trimmed(text: str) -> str:
    """The text without the empty lines at either end."""
    lines = text.replace("\r\n", "\n").split("\n")
    filled = [number for number, line in enumerate(lines) if line.strip()]
    return "\n".join(lines[filled[0] : filled[-1] + 1]) if filled else ""


def _is_absent(value: object) -> bool:
    """Whether a field is empty. pandas writes NaN for an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _in_order(value: dict[str, Any]) -> list[tuple[str, Any]]:
    """A record's (name, value) pairs that are not empty: the usual fields first, and then the rest by name."""
    fields = [(field_name(key), item) for key, item in value.items() if not _is_absent(item)]
    return sorted(fields, key=lambda field: (_ORDER.get(field[0], len(_ORDER)), field[0]))


def _fields_of(record: Record) -> list[tuple[str, Any]]:
    """Its (name, value) pairs. A record that is a bare string or a bare list of messages has one."""
    if isinstance(record.value, dict):
        return _in_order(record.value)
    return [("messages" if is_chat(record.value) else "text", record.value)]


def _strings(passage: Passage) -> list[str]:
    return passage.texts if isinstance(passage, Chat) else [passage]


class _RecordReader:
    """Takes the text from each record, and remembers the names of the fields that it used and left out."""

    def __init__(self, path: Path, chosen: list[str]) -> None:
        self._path = path
        self._chosen = chosen
        self.used: dict[str, None] = {}  # a set that keeps its order
        self.left_out: set[str] = set()

    def passages(self, record: Record) -> list[Passage]:
        try:
            found = self._by_field(record)
        except RecursionError:
            raise InputError(f"{self._path}, {record.place}, is nested too deeply. Remove that record.") from None
        for _, passage in found:
            require_whole_characters(self._path, record, "".join(_strings(passage)))
        if not self._chosen:
            found = self._without_repeats(found)
        self.used |= dict.fromkeys(name for name, _ in found)
        return [passage for _, passage in found]

    def _by_field(self, record: Record) -> list[tuple[str, Passage]]:
        fields = _fields_of(record)
        if not self._chosen:
            return [(name, passage) for name, value in fields for passage in self._unless_label(name, value)]
        self.left_out |= {name for name, _ in fields if name not in self._chosen}
        fields = [(name, value) for wanted in self._chosen for name, value in fields if name == wanted]
        return [(name, passage) for name, value in fields for passage in self._walk(value)]

    def _without_repeats(self, found: list[tuple[str, Passage]]) -> list[tuple[str, Passage]]:
        """Drops each field, such as a `prompt`, whose text is already in the record's `text` or chat."""
        wholes = [passage for name, passage in found if name == "text" or isinstance(passage, Chat)]
        whole = "\n".join(string for passage in wholes for string in _strings(passage))
        kept: list[tuple[str, Passage]] = []
        for name, passage in found:
            if name != "text" and isinstance(passage, str) and passage in whole:
                self.left_out.add(f"{name} (where it repeats other text)")
            else:
                kept.append((name, passage))
        return kept

    def _unless_label(self, name: str, value: object) -> Iterator[Passage]:
        """The passages in a field, or none if it only says something about the text."""
        is_number = isinstance(value, int | float) or (isinstance(value, str) and _NUMBER.fullmatch(value))
        is_other_data = not isinstance(value, str | int | float | list | dict)  # Parquet's pictures and dates
        if is_other_data or (name not in _ORDER and (is_number or _LABEL.fullmatch(name))):
            self.left_out.add(name)
        elif name not in _ORDER and isinstance(value, list) and not is_chat(value):
            for item in value:
                yield from self._unless_label(name, item)
        else:
            yield from self._walk(value)

    def _walk(self, value: Any) -> Iterator[Passage]:
        """The passages in a value, at any depth."""
        if is_chat(value):
            chat = self._chat(value)
            if chat.texts:
                yield chat
        elif isinstance(value, dict):
            for name, item in _in_order(value):
                yield from self._unless_label(name, item)
        elif isinstance(value, list):
            for item in value:
                yield from self._walk(item)
        elif isinstance(value, str | int | float) and (text := _trimmed(str(value))):
            yield text

    def _texts(self, value: object) -> list[str]:
        return [string for passage in self._walk(value) for string in _strings(passage)]

    def _chat(self, turns: list[dict[str, Any]]) -> Chat:
        chat = Chat(messages=[], texts=[])
        for turn in turns:
            message = dict(_in_order(turn))
            role = field_name(str(message.pop("role", None) or message.pop("from", "user")))
            chat.texts.extend(self._texts(message))
            content = "\n".join(self._texts([message.pop("content", None), message.pop("value", None)]))
            chat.messages.append(message | {"role": _ROLES.get(role, role), "content": content})
        return chat
