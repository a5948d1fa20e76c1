"""Storing block scales in a `ScaleLayout`, by the very arithmetic of `formats.offsets`."""

import triton
import triton.language as tl

from fp4_moe_kernels.formats import offsets

interleaved_offset = triton.jit(offsets.interleaved_offset)
cdna4_offset = triton.jit(offsets.cdna4_offset)


@triton.jit
def store_scales(ptr: tl.tensor, scales: tl.tensor, row: tl.tensor, ok: tl.tensor, L: tl.constexpr) -> None:
    """uint8 [R, at least L.width], zero past the last block, to the layout's rows [R]."""
    row, block = row[:, None].to(tl.int64), tl.arange(0, scales.shape[1])[None, :]
    if L.name == "interleaved":
        at = interleaved_offset(row, block, L.width // 4)
        at = tl.max_contiguous(tl.multiple_of(at, (1, 4)), (1, 4))  # four blocks lie side by side
    elif L.name == "cdna4":
        at = cdna4_offset(row, block, L.width)
    else:
        at = row * L.width + block
    tl.store(ptr + at, scales, ok[:, None] & (block < L.width))
