"""The frame of a grouped GEMM in plain Triton, with one program for each unit of work.

A target supplies only the loop over K, as the `multiply` of `tiled_gemm`.
"""

import triton
import triton.language as tl

from fp4_moe_kernels.gemm.base import GemmTensors
from fp4_moe_kernels.gemm.work import finish_tile, input_rows, locate, wait_for_tiles
from fp4_moe_kernels.ops.numerics import narrow, widen
from fp4_moe_kernels.ops.route import Routing


@triton.jit
def tiled_gemm(
    tensors: GemmTensors, routing: Routing, num_pairs: tl.tensor, PLAN: tl.constexpr, multiply: tl.constexpr
) -> None:
    """`multiply(tensors, work, x_row, weight_row, PLAN)` gives the FP32 sums [weight rows, pairs].

    x_row: int64 [pairs], rows of the input. weight_row: int64 [weight rows], rows of all experts' stacked matrices.
    """
    TILE: tl.constexpr = PLAN.tile
    num_tiles = wait_for_tiles(routing, num_pairs, PLAN)
    if tl.program_id(0) < num_tiles * PLAN.strips * TILE.split:
        work = locate(tl.program_id(0), num_tiles, routing, PLAN)
        row = work.start_row + tl.arange(0, TILE.pairs)
        # Spare rows repeat the last, so that the loop needs no mask.
        x_row = input_rows(tl.minimum(row, work.end_row - 1), work, routing, PLAN).to(tl.int64)
        first_column = work.strip * TILE.weight_rows
        weight_row = work.expert.to(tl.int64) * PLAN.n + first_column + tl.arange(0, TILE.weight_rows)

        sums = multiply(tensors, work, x_row, weight_row, PLAN)
        sums *= tl.load(tensors.row_scales + weight_row)[:, None]
        if tensors.x_row_scales is not None:
            sums *= tl.load(tensors.x_row_scales + x_row)[None, :]
        if tensors.bias is not None:
            sums += widen(tl.load(tensors.bias + weight_row, mask=work.part == 0, other=0.0))[:, None]

        y = narrow(finish_tile(sums, PLAN), tensors.y.dtype.element_ty)
        ROWS_TO_A_COLUMN: tl.constexpr = TILE.weight_rows // y.shape[1]  # two, if gate and up became one
        y_row = row.to(tl.int64) * TILE.split + work.part
        column = tl.multiple_of(first_column // ROWS_TO_A_COLUMN, 16) + tl.arange(0, y.shape[1])
        y_at = tensors.y + y_row[:, None] * (PLAN.n // ROWS_TO_A_COLUMN) + column[None, :]
        tl.store(y_at, y, mask=(row < work.end_row)[:, None])
