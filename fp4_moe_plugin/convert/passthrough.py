"""Copying the tensors that are not converted experts. Each comes as an entry of `other_tensors`."""

import re
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from fp4_moe_kernels import Quantized
from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_plugin.checkpoint import encodings, validate
from fp4_moe_plugin.checkpoint.dense import PLAIN, decode_stored, is_plain, require_finite
from fp4_moe_plugin.checkpoint.dialects.compressed_tensors import CompressedTensors
from fp4_moe_plugin.checkpoint.encodings import Parts, ScaleBlock
from fp4_moe_plugin.convert.destination import ShardWriter
from fp4_moe_plugin.convert.rounded import matrix_outline
from fp4_moe_plugin.errors import CheckpointError

_SHARD_BYTES = 2**31
_PIECE_BYTES = 2**24
# A tensor of such a name changes what a matrix means, and only the source's quantization config says how.
_OF_QUANTIZED_MATRICES = re.compile(r"\.(qweight|qzeros|g_idx|weight_g_idx|pre_quant_scale|absmax|quant_state|SCB)\b")


def outline_of(name: str, parts: Parts) -> Tensor:
    """The tensor as the result will hold it, on the meta device.

    Matrices that the source had quantized become BF16, since its quantization config is not carried over.
    """
    if is_plain(parts) and parts[PLAIN].dtype not in validate.FP8:
        return parts[PLAIN].outline()
    shape = encodings.matrix_shape(parts)
    if shape is None or len(shape) != 2 or encodings.holds_fp4(parts):
        raise CheckpointError(
            f"{name} is quantized in a form that cannot be carried over. Convert from the 16-bit original."
        )
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def require_self_contained(names: Iterable[str]) -> None:
    """Refuses a part of a quantized matrix that would be copied as a tensor in its own right."""
    for name in names:
        if _OF_QUANTIZED_MATRICES.search(name):
            raise CheckpointError(
                f"{name} belongs to a quantization that cannot be carried over. Convert from the 16-bit original."
            )


def into_shards(tensors: Mapping[str, Parts]) -> list[list[str]]:
    """The names that each shard holds, in the order given."""
    shards: list[list[str]] = []
    room = 0
    for name, parts in tensors.items():
        size = outline_of(name, parts).nbytes
        if size > room or not shards:
            shards.append([])
            room = _SHARD_BYTES
        shards[-1].append(name)
        room -= size
    return shards


def fp8_tensors(name: str, matrix: Quantized) -> dict[str, Tensor]:
    """The tensors that stand for the matrix `name` in FP8."""
    module = name.removesuffix(".weight")
    return {f"{module}.{suffix}": tensor for suffix, tensor in CompressedTensors().matrix_tensors(matrix).items()}


def outlines_of(name: str, parts: Parts, as_fp8: bool = False) -> dict[str, Tensor]:
    """The result's tensors for this one of the source's, on the meta device."""
    outline = outline_of(name, parts)
    return fp8_tensors(name, matrix_outline(FORMATS["fp8"], *outline.shape)) if as_fp8 else {name: outline}


def copy_tensor(
    name: str, parts: Parts, block: ScaleBlock, writer: ShardWriter, advance: Callable[[int], None]
) -> None:
    def append(piece: Tensor) -> None:
        # Buffers such as masks and clipping bounds may hold infinities by design.
        is_weight = name.endswith(("weight", "bias", "_proj")) and piece.dtype in validate.WIDE_FLOATS
        if is_weight:
            require_finite(name, piece)
        writer.append(name, piece)

    if not is_plain(parts):
        append(decode_stored(name, parts, block).bfloat16())
        advance(sum(part.nbytes for part in parts.values()))
        return
    tensor = parts[PLAIN]
    for start in range(0, tensor.nbytes, _PIECE_BYTES):
        piece = tensor.read_bytes(start, min(_PIECE_BYTES, tensor.nbytes - start))
        append(piece.view(tensor.dtype))
        advance(piece.nbytes)
