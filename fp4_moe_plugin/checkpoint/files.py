"""A model's folder: its configs, and its tensors read piece by piece. Nothing is unpickled."""

import json
import math
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fp4_moe_plugin.checkpoint.config import check_types, quantization_config
from fp4_moe_plugin.checkpoint.dialects.base import IGNORE_LISTS, Json
from fp4_moe_plugin.errors import CheckpointError

_WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "U16": torch.uint16,
    "I32": torch.int32,
    "U32": torch.uint32,
    "I64": torch.int64,
    "U64": torch.uint64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F4": torch.float4_e2m1fn_x2,
}
_AGAIN = "Download or copy the model again."


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor in a safetensors file, whose bytes start at `offset`.

    It is read with plain reads, since mapped pages would count against the process's memory.
    """

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    path: Path
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: int) -> "StoredTensor":
        """The slice at `index` along the first axis."""
        offset = self.offset + index * (self.nbytes // self.shape[0])
        return StoredTensor(self.name, self.dtype, self.shape[1:], self.path, offset)

    def of_expert(self, expert: int) -> "StoredTensor":
        """One expert's share of a stack. A single value is shared by all experts."""
        return self[expert] if math.prod(self.shape) > 1 else self

    def read_bytes(self, start: int, size: int) -> Tensor:
        """uint8 [size], from byte `start` of the tensor."""
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset + start)
            if file.readinto(data.numpy().data) != size:
                raise CheckpointError(f"{self.path} ends inside {self.name}. {_AGAIN}")
        return data

    def read(self) -> Tensor:
        return self.read_bytes(0, self.nbytes).view(self.dtype).view(self.shape)

    def outline(self) -> Tensor:
        """A tensor of its shape and type on the meta device. Nothing is read."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


class Checkpoint:
    """A model's files. `model` is a folder or a Hugging Face name. `config`, if given, replaces its config.json."""

    def __init__(self, model: str | os.PathLike[str], config: Json | None = None) -> None:
        self.folder = _folder_of(str(model))
        self.config = config or read_json(self.folder / "config.json")
        check_types(self.config)

    @cached_property
    def quantization(self) -> Json | None:
        side_file = self.folder / "hf_quant_config.json"
        quantization = quantization_config(self.config)
        _check_lists(quantization or {})
        if needs_side_file(quantization) and side_file.exists():
            quantization = read_json(side_file)
            _check_lists(quantization)
        return quantization

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for path in self._shards():
            for tensor in read_header(path):
                if tensor.name in tensors:
                    raise CheckpointError(
                        f"{tensor.name} is in both {tensors[tensor.name].path.name} and {path.name}. "
                        "Remove the file that does not belong to this model."
                    )
                tensors[tensor.name] = tensor
        return tensors

    def _shards(self) -> list[Path]:
        index = self.folder / INDEX
        if not index.exists():
            paths = sorted(path for path in self.folder.glob("*.safetensors") if not path.name.startswith("."))
            # An adapter, or the same weights in Mistral's own format, may lie beside the model.
            paths = [path for path in paths if not path.name.startswith(("adapter_", "consolidated"))] or paths
            _refuse_lost_shards(paths)
            if not paths:
                raise CheckpointError(
                    f"{self.folder} holds no .safetensors file. Pickled weights (.bin, .pt) are never "
                    "opened; save the model as safetensors."
                )
            return paths
        weight_map = read_json(index).get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
            raise CheckpointError(f'{index} has no "weight_map" of tensor names to file names. {_AGAIN}')
        names = sorted(set(weight_map.values()))
        for name in names:  # by name alone, since the files of a Hugging Face cache are links out of it
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise CheckpointError(f"{index} names {name!r}, which is outside the model's folder. {_AGAIN}")
            if not (self.folder / name).is_file():
                raise CheckpointError(f"{index} names {name!r}, which is missing. {_AGAIN}")
        if (self.folder / _WHOLE).exists() and _WHOLE not in names:
            raise CheckpointError(
                f"{self.folder} holds two sets of weights: Transformers reads {_WHOLE}, and vLLM the shards in "
                f"{INDEX}. Remove the older set."
            )
        return [self.folder / name for name in names]


def _refuse_lost_shards(paths: list[Path]) -> None:
    """Refuses a gap in the shards' numbers. With no index, nothing else tells how many there should be."""
    matches = [match for path in paths if (match := re.fullmatch(r"(.*)-(\d+)-of-(\d+)\.safetensors", path.name))]
    names = {path.name for path in paths}
    for stem, digits, total in {(match[1], len(match[2]), match[3]) for match in matches}:
        starts_at_zero = f"{stem}-{0:0{digits}}-of-{total}.safetensors" in names
        last = int(total) - 1 if starts_at_zero else int(total)
        for number in range(1, last + 1):
            name = f"{stem}-{number:0{digits}}-of-{total}.safetensors"
            if name not in names and f"{stem}-{number}-of-{total}.safetensors" not in names:
                raise CheckpointError(f"{paths[0].parent / name} is missing, and so is the index. {_AGAIN}")


def _check_lists(quantization: Json) -> None:
    for key in ("quantization", "quantized_layers", "config_groups", "extra_config"):
        if not isinstance(quantization.get(key) or {}, dict) or quantization.get("quantization", {}) is None:
            raise CheckpointError(f"The quantization config's \"{key}\" is not an object. Restore the model's own.")
    for key in IGNORE_LISTS:
        if not isinstance(quantization.get(key) or [], list):
            raise CheckpointError(f'The quantization config\'s "{key}" is not a list. Correct it.')


def needs_side_file(inline: Json | None) -> bool:
    """Whether to look for hf_quant_config.json, given the quantization config in config.json.

    ModelOpt may declare everything, or just its list of layers, in that file alone.
    """
    if inline is None:
        return True
    settings = inline.get("quantization", inline)
    return str(settings.get("quant_algo")).upper() == "MIXED_PRECISION" and "quantized_layers" not in settings


def read_json(path: Path) -> Json:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing. Give the folder that holds the model's config.json.") from None
    except (ValueError, RecursionError) as error:
        _refuse_lfs_pointer(path)
        raise CheckpointError(f"{path} is not valid JSON: {error}. Repair or replace it.") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} should hold a JSON object. Repair or replace it.")
    return value


def read_header(path: Path) -> list[StoredTensor]:
    try:
        # It validates the header against the file's size. For "pt" it would map the file as writable memory, which
        # fails for a file larger than the machine's.
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        _refuse_lfs_pointer(path)
        raise CheckpointError(f"{path} is cut short or damaged ({error}). {_AGAIN}") from None
    with path.open("rb") as file:  # the library does not tell where a tensor lies
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        if not name.isprintable():
            raise CheckpointError(f"{path} has a tensor named {name[:200]!r}, with control characters. {_AGAIN}")
        if entry["dtype"] not in DTYPES:
            raise CheckpointError(f"{name} in {path} has the type {entry['dtype']}, which fp4_moe cannot read.")
        shape = entry["shape"]
        if entry["dtype"] == "F4":  # the file counts values, and PyTorch pairs of them
            shape[-1] //= 2
        offset = 8 + size + entry["data_offsets"][0]
        tensors.append(StoredTensor(name, DTYPES[entry["dtype"]], tuple(shape), path, offset))
    return tensors


def _refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if b"git-lfs" in file.read(64):
            raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")


def hub_name(folder: Path) -> str | None:
    """`owner/name`, if the folder is a snapshot in a Hugging Face cache."""
    match = re.search(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+$", str(folder.resolve()))
    return f"{match[1]}/{match[2]}" if match else None


def shared_name(model: str) -> str:
    """A model's Hugging Face name, or its folder's own name: a picture gets shared, and should hold no path."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        return model
    return hub_name(folder) or folder.resolve().name


def _folder_of(model: str) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise CheckpointError(f"{model} is a file. Give the folder that holds the model's config.json.")
    if model.count("/") != 1 or model.startswith((".", "/", "~")):
        raise CheckpointError(f"There is no folder {model}. Give a model's folder, or a Hugging Face owner/name.")
    from huggingface_hub import snapshot_download

    other_weights = ["*.bin", "*.pt", "*.pth", "*.gguf", "*.onnx", "*.h5", "*.msgpack", "original/*", "metal/*"]
    try:
        return Path(snapshot_download(model, ignore_patterns=other_weights))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise CheckpointError(
            f"{model} is not a folder here, and Hugging Face did not supply it ({reason}). Check the name."
        ) from None
