"""Storing block scales in a `ScaleLayout`, by the very arithmetic of `formats.offsets`."""

import triton
import triton.language as tl

from fp4_moe_kernels.formats import offsets

interleaved_offset = triton.jit(offsets.interleaved_offset)
cdna4_offset = triton.jit(offsets.cdna4_offset)


@triton.jit
def store_scales(ptr: tl.tensor, scales: tl.tensor, row: tl.tensor, ok: tl.tensor, LAYOUT: tl.constexpr) -> None:
    """Store uint8 `scales` [rows, at least LAYOUT.width], zero past the last block, at the layout's `row` [rows]."""
    row = row[:, None].to(tl.int64)
    block = tl.arange(0, scales.shape[1])[None, :]
    if LAYOUT.name == "interleaved":
        at = interleaved_offset(row, block, LAYOUT.width // 4)
        at = tl.max_contiguous(tl.multiple_of(at, (1, 4)), (1, 4))  # four blocks lie side by side
    elif LAYOUT.name == "cdna4":
        at = cdna4_offset(row, block, LAYOUT.width)
    else:
        at = row * LAYOUT.width + block
    tl.store(ptr + at, scales, ok[:, None] & (block < LAYOUT.width))
