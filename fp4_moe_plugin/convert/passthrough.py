"""What a conversion does not quantize: the other tensors, and the tokenizer and its like."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from fp4_moe_plugin.checkpoint import encodings, validate
from fp4_moe_plugin.checkpoint.dense import Block, decode_stored
from fp4_moe_plugin.checkpoint.files import StoredTensor
from fp4_moe_plugin.convert.destination import RECORD, Destination, ShardWriter
from fp4_moe_plugin.errors import CheckpointError

Parts = Mapping[str, StoredTensor]  # an entry of `other_tensors`

_SHARD_BYTES = 2**31
_PIECE_BYTES = 2**24
_NOT_COPIED = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack", ".index.json")


def outline_of(name: str, parts: Parts) -> Tensor:
    """Quantized matrices outside the experts become BF16, so that the result needs one quantization config."""
    if "" in parts and parts[""].dtype not in validate.FP8:
        return parts[""].outline()
    shape = encodings.matrix_shape(parts)
    if shape is None or len(shape) != 2 or encodings.holds_fp4(parts):
        raise CheckpointError(
            f"{name} is quantized in a form that cannot be carried over. Convert from the 16-bit original."
        )
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def into_shards(tensors: Mapping[str, Parts]) -> list[dict[str, Tensor]]:
    shards: list[dict[str, Tensor]] = []
    room = 0
    for name, parts in tensors.items():
        outline = outline_of(name, parts)
        if outline.nbytes > room or not shards:
            shards.append({})
            room = _SHARD_BYTES
        shards[-1][name] = outline
        room -= outline.nbytes
    return shards


def copy_tensor(name: str, parts: Parts, block: Block, writer: ShardWriter, advance: Callable[[int], None]) -> None:
    def append(piece: Tensor) -> None:
        # Buffers such as masks and clipping bounds may hold infinities by design.
        is_weight = name.endswith(("weight", "bias", "_proj")) and piece.dtype in validate.WIDE_FLOATS
        if is_weight and (fault := validate.check_floats(piece, *piece.shape)):
            raise CheckpointError(f"{name} {fault}. Repair the source, or download it again.")
        writer.append(name, piece)

    if "" not in parts:
        append(decode_stored(name, parts, block).bfloat16())
        advance(sum(part.nbytes for part in parts.values()))
        return
    tensor = parts[""]
    for start in range(0, tensor.nbytes, _PIECE_BYTES):
        piece = tensor.read_bytes(start, min(_PIECE_BYTES, tensor.nbytes - start))
        append(piece.view(tensor.dtype))
        advance(piece.nbytes)


def copy_files(source: Path, destination: Destination) -> None:
    """All but weights, configs that are rewritten, and hidden files such as .git."""
    for path in sorted(source.rglob("*")):
        name = path.relative_to(source)
        skipped = path.name.endswith(_NOT_COPIED) or str(name) in ("config.json", "hf_quant_config.json", RECORD)
        if path.is_file() and not skipped and not any(part.startswith(".") for part in name.parts):
            with path.open("rb") as original, destination.new_file(str(name)) as copy:
                shutil.copyfileobj(original, copy)
