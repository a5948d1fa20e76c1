"""The frame of a grouped GEMM in plain Triton: one program for each (tile of pairs, column of weight rows).

A target supplies only the loop over K, as the `multiply` of `tiled_gemm`.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from fp4_moe_kernels.gemm.base import Problem, finish_tile
from fp4_moe_kernels.ops.numerics import follow_previous_kernel, narrow, widen
from fp4_moe_kernels.ops.route import local_expert, read_tile


@dataclass(frozen=True)
class TiledPlan(Problem):
    weight_rows: int
    native: bool
    split = 1

    @property
    def columns(self) -> int:
        return self.n // self.weight_rows


@triton.jit
def tiled_gemm(
    x_ptr: tl.tensor, x_blocks_ptr: tl.tensor, x_scales_ptr: tl.tensor, codes_ptr: tl.tensor,
    scales_ptr: tl.tensor, row_scales_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    pair_of_row_ptr: tl.tensor, tiles_ptr: tl.tensor, map_ptr: tl.tensor, P: tl.constexpr, multiply: tl.constexpr,
) -> None:  # fmt: skip
    """`multiply` gives the FP32 sums [weight rows, pairs] of input rows against stacked weight rows."""
    follow_previous_kernel(False, P.native)
    tile, n = tl.program_id(0) // P.columns, tl.program_id(0) % P.columns * P.weight_rows
    if P.direct:  # tiles_ptr holds the top-k ids
        expert, start, end = local_expert(tl.load(tiles_ptr + tile), map_ptr, P), tile, tile + 1
        needed = expert < P.experts.local
    else:
        expert, start, end = read_tile(tiles_ptr, tile)
        needed = tile < tl.load(tiles_ptr)
    if needed:
        row = start + tl.arange(0, P.tile_rows)
        source = tl.minimum(row, end - 1)  # spare rows repeat the last, so that the loop needs no mask
        if P.activation is not None:
            source = (source if P.direct else tl.load(pair_of_row_ptr + source)) // P.experts.top_k
        weight_row = expert.to(tl.int64) * P.n + n + tl.arange(0, P.weight_rows)
        z = multiply(x_ptr, x_blocks_ptr, codes_ptr, scales_ptr, source.to(tl.int64), weight_row, P)
        z *= tl.load(row_scales_ptr + weight_row)[:, None]
        if x_scales_ptr is not None:
            z *= tl.load(x_scales_ptr + source)[None, :]
        if bias_ptr is not None:
            z += widen(tl.load(bias_ptr + weight_row))[:, None]
        y = narrow(finish_tile(z, P, P.native), y_ptr.dtype.element_ty)
        SHRINK: tl.constexpr = P.weight_rows // y.shape[1]
        column = tl.multiple_of(n // SHRINK, 16) + tl.arange(0, y.shape[1])
        tl.store(y_ptr + row[:, None].to(tl.int64) * (P.n // SHRINK) + column[None, :], y, (row < end)[:, None])
