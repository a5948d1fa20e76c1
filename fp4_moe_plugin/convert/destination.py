"""The folder that a conversion writes. It looks like a model only once it is whole.

Each file is written under a temporary name, synced and renamed; the index and config.json come last. A
record of the settings and of the finished shards lets the same command resume. Once the folder is whole, the
command replaces a damaged shard and touches nothing else, since the user may have edited the rest.
"""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from fp4_moe_kernels.formats.spec import round_up
from fp4_moe_plugin.checkpoint.dialects.base import Json
from fp4_moe_plugin.checkpoint.files import DTYPES, read_json
from fp4_moe_plugin.convert.allocation import Allocation
from fp4_moe_plugin.errors import InputError

RECORD = "fp4_moe_conversion.json"
_PARTIAL = ".partial"
_CONFIG = "config.json"
_HELD_CONFIG = "config.json.held"  # set aside while a shard is replaced
# What file systems, file managers and git leave in a folder that its owner takes for empty.
_NOT_CONTENT = (RECORD + _PARTIAL, "lost+found", ".DS_Store", "Thumbs.db", "desktop.ini", ".git", ".gitattributes")
_ALWAYS_RECORDED = {"format_version", "source", "format", "method", "dialect", "ignore", "calibration"}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class ShardWriter:
    """Writes a safetensors file piece by piece; the library would need all its tensors in memory at once."""

    def __init__(self, file: BinaryIO, outline: Mapping[str, Tensor]) -> None:
        """outline: each tensor that the file will hold, by name. Only shapes and types are used."""
        self._file = file
        self._unwritten: dict[str, range] = {}  # each tensor's bytes, counted from the end of the header
        header: Json = {"__metadata__": {"format": "pt"}}
        start = 0
        for name in sorted(outline, key=lambda name: (-outline[name].itemsize, name)):  # widest first, so all align
            tensor = outline[name]
            end = start + tensor.numel() * tensor.itemsize
            header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
            self._unwritten[name] = range(start, end)
            start = end
        text = json.dumps(header, separators=(",", ":")).encode()
        text = text.ljust(round_up(len(text), 8))
        self._header_bytes = file.write(len(text).to_bytes(8, "little") + text)

    def append(self, name: str, piece: Tensor) -> None:
        """Writes the next values of the tensor `name`."""
        unwritten = self._unwritten[name]
        assert piece.nbytes <= len(unwritten), name
        self._file.seek(self._header_bytes + unwritten.start)
        self._file.write(piece.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        self._unwritten[name] = unwritten[piece.nbytes :]

    @property
    def is_whole(self) -> bool:
        return not any(self._unwritten.values())


class Destination:
    """`was_whole` says that an earlier run came to its end. `replaced` are the shards that were damaged or lost."""

    def __init__(self, folder: Path, identity: Json) -> None:
        """identity: all that decides the result, which is the settings and a digest of the source."""
        self.folder = folder
        self._record: Json = {"identity": identity, "shards": {}}
        self.was_whole = False
        self.replaced: list[str] = []
        if (folder / RECORD).exists():
            self._resume(identity)
        elif found := sorted(path.name for path in folder.iterdir() if path.name not in _NOT_CONTENT):
            raise InputError(
                f"{folder} is not empty (it holds {found[0]}), and holds no conversion to resume. Choose a new folder."
            )
        else:
            self.write_json(RECORD, self._record)

    def _resume(self, identity: Json) -> None:
        record = _read_record(self.folder / RECORD)
        # Earlier releases had no --size. Any other setting that they did not record is not compared.
        recorded = identity | {"size": None} | record["identity"]
        if changed := [key for key, value in identity.items() if recorded[key] != value]:
            raise self._holds_another("size" if "size" in changed else changed[0])
        self.was_whole = (self.folder / _CONFIG).exists() or (self.folder / _HELD_CONFIG).exists()
        self._record = record if self.was_whole else record | {"identity": identity}

    def _holds_another(self, what: str) -> InputError:
        return InputError(
            f"{self.folder} holds a conversion with another {what}. Choose a new folder, or delete that one."
        )

    def allocation(self, choose: Callable[[], Allocation]) -> Allocation:
        """The first run's choice of precisions stands, since a later measurement could differ in its last bits."""
        if "allocation" not in self._record:
            self._record["allocation"] = asdict(choose())
            self.write_json(RECORD, self._record)
        return Allocation(**self._record["allocation"])

    def check_shards(self, shards: Collection[str]) -> None:
        """Finds which of the result's weight files an earlier run left intact. Call it before any is written."""
        recorded = self._record["shards"]
        if not set(recorded).issubset(shards):
            raise self._holds_another("set of files")
        intact = {name: notes for name, notes in recorded.items() if self._is_intact(name, notes)}
        self.replaced = [name for name in (shards if self.was_whole else recorded) if name not in intact]
        self._record["shards"] = intact

    def _is_intact(self, name: str, notes: Json) -> bool:
        path = self.folder / name
        if not path.is_file() or path.stat().st_size != notes["bytes"]:
            return False
        if "sha256" not in notes:  # the first release recorded only sizes, so its unfinished work is done again
            return self.was_whole
        return _digest(path) == notes["sha256"]

    def finished(self, shard: str) -> bool:
        """Whether a shard is complete, and unchanged since."""
        return shard in self._record["shards"]

    @property
    def identity(self) -> Json:
        return self._record["identity"]

    def config(self) -> Json:
        """The config.json of a folder that was whole, even while it is set aside."""
        return read_json(self.folder / (_CONFIG if (self.folder / _CONFIG).exists() else _HELD_CONFIG))

    @property
    def has_digests(self) -> bool:
        return all("sha256" in notes for notes in self._record["shards"].values())

    @contextmanager
    def shard(self, name: str, outline: Mapping[str, Tensor]) -> Iterator[ShardWriter]:
        """A writer for a new shard, which goes into the record once it is complete."""
        with self._weight_file(name) as file:
            writer = ShardWriter(file, outline)
            yield writer
            assert writer.is_whole

    def copy_weights(self, name: str, original: Path) -> None:
        with original.open("rb") as content, self._weight_file(name) as file:
            shutil.copyfileobj(content, file)

    @contextmanager
    def _weight_file(self, name: str) -> Iterator[BinaryIO]:
        if (self.folder / _CONFIG).exists():
            (self.folder / _CONFIG).replace(self.folder / _HELD_CONFIG)
        with self.new_file(name) as file:
            yield file
        path = self.folder / name
        self._record["shards"][name] = {"bytes": path.stat().st_size, "sha256": _digest(path)}
        self.write_json(RECORD, self._record)

    def restore_config(self) -> None:
        if (self.folder / _HELD_CONFIG).exists():
            (self.folder / _HELD_CONFIG).replace(self.folder / _CONFIG)

    def add_file(self, name: str, content: bytes) -> None:
        """Leaves alone a file that is already there: it is the user's, or an earlier run's."""
        if not (self.folder / name).exists():
            with self.new_file(name) as file:
                file.write(content)

    def write_json(self, name: str, value: Json) -> None:
        with self.new_file(name) as file:
            file.write(json.dumps(value, indent=2).encode() + b"\n")

    @contextmanager
    def new_file(self, name: str) -> Iterator[BinaryIO]:
        """An open file that gets its name only once it is written and synced."""
        path = self.folder / name
        partial = self.folder / (name + _PARTIAL)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_record(path: Path) -> Json:
    damaged = InputError(
        f"{path} is damaged, so that conversion cannot resume. Choose a new folder, or delete that one."
    )
    try:
        record = read_json(path)
    except InputError:
        raise damaged from None
    identity = record.get("identity")
    shards = record.get("shards")
    if not isinstance(identity, dict) or not identity.keys() >= _ALWAYS_RECORDED or not isinstance(shards, dict):
        raise damaged
    for notes in shards.values():
        if not isinstance(notes, dict) or "bytes" not in notes:
            raise damaged
    if "allocation" in record:
        try:
            TypeAdapter(Allocation).validate_python(record["allocation"])
        except ValidationError:
            raise damaged from None
    return record


@contextmanager
def open_destination(folder: Path, source: Path, identity: Json) -> Iterator[Destination]:
    if folder.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{folder} is inside the source, which is never changed. Choose a folder outside it.")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Choose a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another conversion is writing to {folder}. Wait for it, or stop it.") from None
        yield Destination(folder, identity)
    finally:
        os.close(handle)
