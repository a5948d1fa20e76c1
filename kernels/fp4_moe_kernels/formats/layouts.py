"""Block scales in the layouts that tensor cores read: NVIDIA's 128x4 interleaving, and AMD's CDNA4."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp4_moe_kernels.formats.offsets import cdna4_offset, interleaved_offset
from fp4_moe_kernels.formats.spec import FORMATS, round_up

TensorOrShape = Tensor | tuple[int, ...]


@dataclass(frozen=True)
class ScaleLayout:
    """Where the bytes of a matrix of block scales lie. All padding is 0.

    name: `rows`, `interleaved` or `cdna4`.
    blocks: the scales in one row.
    """

    name: str
    blocks: int

    @property
    def band(self) -> int:
        """The rows that are stored together. The matrix is padded to whole bands."""
        return {"rows": 1, "interleaved": 128, "cdna4": 32}[self.name]

    @property
    def width(self) -> int:
        """The bytes that one row takes, with its padding."""
        return round_up(self.blocks, {"rows": 1, "interleaved": 4, "cdna4": 8}[self.name])

    def offset(self, row: Any, block: Any) -> Any:
        """The byte at which a scale lies: an int for ints, and a tensor for tensors."""
        if self.name == "interleaved":
            return interleaved_offset(row, block, self.width // 4)
        if self.name == "cdna4":
            return cdna4_offset(row, block, self.width)
        return row * self.width + block

    def offsets_of_rows(self, rows: Tensor) -> Tensor:
        """int64 [rows, width]: the offset of every byte of the rows with these numbers, padding included."""
        return self.offset(rows.long()[:, None], torch.arange(self.width, device=rows.device))

    def arrange(self, scales: Tensor) -> Tensor:
        """[rows, blocks] to the flat layout."""
        flat = scales.new_zeros(round_up(len(scales), self.band) * self.width)
        flat[self.offsets_of_rows(torch.arange(len(scales), device=scales.device))[:, : self.blocks]] = scales
        return flat

    def gather(self, flat: Tensor, rows: Tensor) -> Tensor:
        """[rows, blocks] from the flat layout."""
        return flat[self.offsets_of_rows(rows)[:, : self.blocks]]


def first_tiles(row_offsets: Tensor) -> Tensor:
    """Each group's first row of tiles, when every group starts on a fresh one and an empty group takes none."""
    tiles = (row_offsets.long().diff() + 127) // 128
    return tiles.cumsum(0) - tiles


def pad_expert_offsets(row_offsets: Tensor) -> Tensor:
    """int32 [groups], such that group n's scales begin in tile row `row_offsets[n] // 128 + result[n]`.

    Group n owns rows `row_offsets[n]` up to `row_offsets[n + 1]`. Nothing is read back from the device.
    """
    if row_offsets.ndim != 1 or not len(row_offsets) or row_offsets.is_floating_point():
        raise ValueError(
            f"row_offsets must be integers [groups + 1], not {row_offsets.dtype} {list(row_offsets.shape)}."
        )
    return (first_tiles(row_offsets) - row_offsets[:-1].long() // 128).int()


@dataclass(frozen=True)
class _Blocking:
    """An operand of logical shape [*batch, rows, columns], whose blocks run along `axis`."""

    shape: tuple[int, ...]
    axis: int
    block: int

    @property
    def scale_shape(self) -> tuple[int, ...]:
        shape = list(self.shape)
        shape[self.axis] //= self.block
        return tuple(shape)

    def offset(self, index: Sequence[Any]) -> Any:
        batch = 0
        for position, extent in zip(index[:-2], self.shape[:-2], strict=True):
            batch = batch * extent + position
        within = interleaved_offset(index[_other_axis(self.axis)], index[self.axis], self.scale_shape[self.axis] // 4)
        return batch * math.prod(self.scale_shape[-2:]) + within

    def all_offsets(self, device: torch.device) -> Tensor:
        ranges = [torch.arange(extent, device=device) for extent in self.scale_shape]
        return self.offset(torch.meshgrid(*ranges, indexing="ij"))


def _other_axis(axis: int) -> int:
    return -2 if axis == -1 else -1


def _blocking(operand: TensorOrShape, format: str, axis: int | None) -> _Blocking:
    """Check the arguments that the functions below share."""
    format = str(format).lower()
    if format not in ("nvfp4", "mxfp4", "mxfp8"):
        raise ValueError(f"Unknown block-scaled format {format!r}. Use nvfp4, mxfp4 or mxfp8.")
    if not isinstance(operand, Tensor | tuple):
        raise ValueError(f"Give a tensor or its shape as a tuple, not a {type(operand).__name__}.")
    shape = list(operand.shape if isinstance(operand, Tensor) else operand)
    if len(shape) < 2 or min(shape) <= 0:
        raise ValueError(f"The operand needs at least 2 dimensions, all positive, but has shape {shape}.")
    if axis is not None and axis not in (-1, -2, len(shape) - 1, len(shape) - 2):
        raise ValueError(f"Blocks run along axis -1 or -2, not {axis}.")
    if axis is not None and axis >= 0:
        axis -= len(shape)
    if isinstance(operand, Tensor):
        dense = -1 if operand.stride(-2) > operand.stride(-1) else -2
        if axis not in (None, dense):
            raise ValueError(f"axis is {axis}, but the operand's strides put its blocks along {dense}.")
        axis = dense
        is_fp4 = operand.dtype == torch.float4_e2m1fn_x2
        is_fp8 = operand.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
        if (is_fp4 and format == "mxfp8") or (is_fp8 and format != "mxfp8"):
            raise ValueError(f"A {operand.dtype} operand cannot be {format}.")
        if is_fp4:  # two values to an element
            shape[axis] *= 2
    if axis is None:
        raise ValueError("A shape does not tell where the blocks run. Give axis=-1 or axis=-2.")
    block = FORMATS[format].block
    if shape[_other_axis(axis)] % 128 or shape[axis] % (4 * block):
        raise ValueError(
            f"{format} scales tile an operand whose blocked extent is a multiple of {4 * block} and whose other "
            f"is a multiple of 128, but they are {shape[axis]} and {shape[_other_axis(axis)]}. Pad the operand."
        )
    return _Blocking(tuple(shape), axis, block)


def get_block_scale_offset(
    index: Sequence[int | Tensor], operand_or_shape: TensorOrShape, format: str, *, axis: int | None = None
) -> Any:
    """Where a scale lies in the interleaved layout: an int for ints, and a tensor for tensors.

    `index` has one entry for each dimension of the operand. Along `axis` it counts blocks, not elements.
    """
    blocking = _blocking(operand_or_shape, format, axis)
    if len(index) != len(blocking.shape):
        raise ValueError(f"The index has {len(index)} entries, and the operand {len(blocking.shape)} dimensions.")
    for position, extent in zip(index, blocking.scale_shape, strict=True):
        if not isinstance(position, Tensor) and not 0 <= position < extent:
            raise ValueError(f"Index {position} is outside the scales, whose shape is {blocking.scale_shape}.")
    return blocking.offset([position.long() if isinstance(position, Tensor) else position for position in index])


def _scale_bytes(scales: Tensor, format: str) -> Tensor:
    is_nvfp4_scale = scales.dtype == torch.float8_e4m3fn and str(format).lower() == "nvfp4"
    if scales.dtype != torch.uint8 and not is_nvfp4_scale:
        raise TypeError(f"{format} scales must be uint8 (or float8_e4m3fn for nvfp4), not {scales.dtype}.")
    return scales.view(torch.uint8)


def to_block_scale(
    scales: Tensor, operand_or_shape: TensorOrShape, format: str, *, axis: int | None = None, out: Tensor | None = None
) -> Tensor:
    """Scales shaped like the operand, with its blocked extent divided by the block, to the flat layout."""
    blocking = _blocking(operand_or_shape, format, axis)
    values = _scale_bytes(scales, format)
    if scales.shape != blocking.scale_shape:
        raise ValueError(f"The scales have shape {tuple(scales.shape)}, and the operand needs {blocking.scale_shape}.")
    if out is None:
        out = scales.new_empty(scales.numel())
    if out.shape != (scales.numel(),) or out.dtype != scales.dtype:
        raise ValueError(f"out must be {scales.dtype} [{scales.numel()}], not {out.dtype} {list(out.shape)}.")
    if out.untyped_storage().data_ptr() == scales.untyped_storage().data_ptr():
        values = values.clone()
    out.view(torch.uint8)[blocking.all_offsets(scales.device)] = values
    return out


def expand_block_scale(
    scales_1d: Tensor, operand_or_shape: TensorOrShape, format: str, *, axis: int | None = None
) -> Tensor:
    """The flat layout to one scale for each element of the operand, in the scales' own type."""
    blocking = _blocking(operand_or_shape, format, axis)
    values = _scale_bytes(scales_1d, format)
    if scales_1d.shape != (math.prod(blocking.scale_shape),):
        raise ValueError(f"The operand has {math.prod(blocking.scale_shape)} scales, not {list(scales_1d.shape)}.")
    expanded = values[blocking.all_offsets(values.device)].repeat_interleave(blocking.block, blocking.axis)
    return expanded.view(scales_1d.dtype)


def apply_mxfp8_scale(x: Tensor, scales_1d: Tensor, output_dtype: torch.dtype | str = "smallest") -> Tensor:
    """x * 2^(scale - 127). "smallest" is the first of FP16, FP32 and FP64 whose normal range holds the results."""
    types = (torch.float16, torch.float32, torch.float64)
    if output_dtype != "smallest" and output_dtype not in types:
        raise ValueError(f'output_dtype must be "smallest", float16, float32 or float64, not {output_dtype}.')
    powers = (expand_block_scale(scales_1d, x, "mxfp8").long() + (1023 - 127)) << 52  # as FP64 bits
    values = x.double() * powers.view(torch.float64)
    sizes = values[(values != 0) & values.isfinite()].abs()
    smallest = next(dtype for dtype in types if _are_normal(sizes, dtype))
    dtype = output_dtype if isinstance(output_dtype, torch.dtype) else smallest
    if dtype.itemsize < smallest.itemsize:
        raise ValueError(f"The results do not fit the normal range of {dtype}. Use {smallest}.")
    return values.to(dtype)


def _are_normal(sizes: Tensor, dtype: torch.dtype) -> bool:
    limits = torch.finfo(dtype)
    return bool(((sizes >= limits.tiny) & (sizes <= limits.max)).all())
