"""The folder that a conversion writes. It looks like a model only once it is whole.

Each file is written under a temporary name, synced and renamed; the index and config.json come last. A
record of the settings and of the finished shards lets the same command resume.
"""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from fp4_moe_plugin.checkpoint.dialect import Json
from fp4_moe_plugin.checkpoint.files import DTYPES, read_json
from fp4_moe_plugin.errors import InputError

RECORD = "fp4_moe_conversion.json"
_PARTIAL = ".partial"
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class ShardWriter:
    """Writes a safetensors file piece by piece; the library would need all its tensors in memory at once."""

    def __init__(self, file: BinaryIO, outline: Mapping[str, Tensor]) -> None:
        header: Json = {"__metadata__": {"format": "pt"}}
        self._file, self._spans, end = file, {}, 0
        for name, tensor in sorted(outline.items(), key=lambda item: (-item[1].itemsize, item[0])):  # all aligned
            start, end = end, end + tensor.numel() * tensor.itemsize
            header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
            self._spans[name] = (start, end)
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._base = file.write(len(text).to_bytes(8, "little") + text)

    def append(self, name: str, piece: Tensor) -> None:
        start, end = self._spans[name]
        assert start + piece.nbytes <= end, name
        self._file.seek(self._base + start)
        self._file.write(piece.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        self._spans[name] = (start + piece.nbytes, end)

    @property
    def is_whole(self) -> bool:
        return all(start == end for start, end in self._spans.values())


class Destination:
    def __init__(self, folder: Path, identity: Json) -> None:
        """`identity` is all that decides the result: the settings, and a digest of the source."""
        self.folder = folder
        self._record: Json = {"identity": identity, "shards": {}}
        if (folder / RECORD).exists():
            found = read_json(folder / RECORD)
            changed = [key for key, value in identity.items() if found.get("identity", {}).get(key) != value]
            if changed:
                raise InputError(
                    f"{folder} holds a conversion with another {changed[0]}. Choose a new folder, or delete that one."
                )
            self._record = found
        elif any(path.name != RECORD + _PARTIAL for path in folder.iterdir()):
            raise InputError(f"{folder} is not empty, and holds no conversion to resume. Choose a new folder.")
        else:
            self.write_json(RECORD, self._record)

    def finished(self, shard: str) -> Json | None:
        """The notes on a shard that an earlier run completed."""
        notes, path = self._record["shards"].get(shard), self.folder / shard
        return notes if notes and path.exists() and path.stat().st_size == notes["bytes"] else None

    @contextmanager
    def shard(self, name: str, outline: Mapping[str, Tensor], notes: Json) -> Iterator[ShardWriter]:
        """`notes` are recorded as they stand when the shard is complete."""
        (self.folder / "config.json").unlink(missing_ok=True)  # when a lost shard is being replaced
        with self.new_file(name) as file:
            writer = ShardWriter(file, outline)
            yield writer
            assert writer.is_whole
        self._record["shards"][name] = notes | {"bytes": (self.folder / name).stat().st_size}
        self.write_json(RECORD, self._record)

    def write_json(self, name: str, value: Json) -> None:
        with self.new_file(name) as file:
            file.write(json.dumps(value, indent=2).encode() + b"\n")

    @contextmanager
    def new_file(self, name: str) -> Iterator[BinaryIO]:
        path, partial = self.folder / name, self.folder / (name + _PARTIAL)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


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
