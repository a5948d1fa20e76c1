"""Quantizing the first GEMM's rows for the second, after finishing them if K was split."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.activation import Activation
from fp4_moe_kernels.ops.activation import curve, gated
from fp4_moe_kernels.ops.launch import Launch, bind
from fp4_moe_kernels.ops.numerics import follow_previous_kernel, narrow, widen
from fp4_moe_kernels.ops.quantize import Operand, RowCoding, bulk_shape, load_rows, quantize_tile
from fp4_moe_kernels.ops.route import Routing


@dataclass(frozen=True)
class RequantizePlan:
    coding: RowCoding
    width: int  # of an activated row
    split: int
    activation: Activation
    is_fp16: bool
    rows: int  # to a program
    hand_over: bool


@triton.jit
def finish_rows(sums_ptr: tl.tensor, row: tl.tensor, ok: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Add FP32 partial sums [rows, split, N] in order, activate, and round to the model's type."""
    A: tl.constexpr = P.activation
    column = tl.arange(0, triton.next_power_of_2(P.coding.width))[None, :]
    mask = ok[:, None] & (column < P.width)
    N: tl.constexpr = 2 * P.width if A.gated else P.width
    if A.gated:
        column = column // 8 * 16 + column % 8
    at = sums_ptr + row[:, None].to(tl.int64) * (P.split * N) + column
    gate, up = tl.zeros(mask.shape, tl.float32), tl.zeros(mask.shape, tl.float32)
    for part in tl.static_range(tl.constexpr(P.split)):
        gate += tl.load(at + part * N, mask, 0.0)
        if A.gated:
            up += tl.load(at + part * N + 8, mask, 0.0)
    h = gated(gate, up, A, False) if A.gated else curve(gate, A, False)
    return widen(narrow(h, tl.float16 if P.is_fp16 else tl.bfloat16))


@triton.jit(do_not_specialize=["num_rows"])
def _requantize_kernel(
    h_ptr: tl.tensor, data_ptr: tl.tensor, scales_ptr: tl.tensor, row_scales_ptr: tl.tensor,
    global_ptr: tl.tensor, tiles_ptr: tl.tensor, num_rows: tl.tensor, P: tl.constexpr,
) -> None:  # fmt: skip
    C: tl.constexpr = P.coding
    follow_previous_kernel(P.hand_over, C.native)
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * P.rows  # the last rows are still in L2
    if tiles_ptr is not None:
        num_rows = tl.load(tiles_ptr + 1)
        if first >= num_rows:
            return
    row = first + tl.arange(0, P.rows)
    ok = row < num_rows
    h = load_rows(h_ptr, row, ok, P.width, C) if P.split == 1 else finish_rows(h_ptr, row, ok, P)
    quantize_tile(h, row, ok, data_ptr, scales_ptr, row_scales_ptr, global_ptr, C)


@dataclass(frozen=True)
class Requantize:
    launch: Launch

    def __call__(self, h: Tensor, routing: Routing, global_scale: Tensor | None) -> Operand:
        plan, rows = self.launch.plan, h.shape[0]
        operand = plan.coding.allocate(rows, h.device)
        # Under expert parallelism most rows are unused, which repays the wait for their count.
        tiles = None if routing.expert_map is None else routing.tiles
        self.launch(-(rows // -plan.rows), h, *operand, global_scale, tiles, rows)
        return operand


def plan_requantize(
    coding: RowCoding, width: int, split: int, activation: Activation, dtype: torch.dtype, pairs: int,
    direct: bool,
) -> Requantize:  # fmt: skip
    few = 1, max(1, min(16, triton.next_power_of_2(coding.width) // 256))
    rows, warps = bulk_shape(coding.width) if pairs >= 256 else few
    plan = RequantizePlan(coding, width, split, activation, dtype == torch.float16, rows, hand_over=direct)
    return Requantize(bind(_requantize_kernel, plan, coding.native, num_warps=warps))
