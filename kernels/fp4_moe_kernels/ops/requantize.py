"""Quantizing the first GEMM's rows for the second, after finishing them if K was split."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.activation import Activation
from fp4_moe_kernels.ops.activation import curve, gated
from fp4_moe_kernels.ops.launch import Launch, bind
from fp4_moe_kernels.ops.numerics import follow_previous_kernel, narrow
from fp4_moe_kernels.ops.quantize import GemmInput, RowBlock, RowCoding, load_rows, quantize_rows
from fp4_moe_kernels.ops.route import Routing


@dataclass(frozen=True)
class RequantizePlan:
    coding: RowCoding
    width: int  # of an activated row
    split: int
    activation: Activation
    is_fp16: bool
    block: RowBlock
    hand_over: bool


@triton.jit
def add_parts(sums_ptr: tl.tensor, row: tl.tensor, ok: tl.tensor, PLAN: tl.constexpr) -> tuple:
    """Add FP32 partial sums [rows, split, N] in order: the gate's and up's. With no gate, the first holds up's."""
    ACTIVATION: tl.constexpr = PLAN.activation
    N: tl.constexpr = 2 * PLAN.width if ACTIVATION.gated else PLAN.width
    column = tl.arange(0, triton.next_power_of_2(PLAN.coding.width))[None, :]
    mask = ok[:, None] & (column < PLAN.width)
    if ACTIVATION.gated:  # gate and up alternate in eights
        column = column // 8 * 16 + column % 8
    at = sums_ptr + row[:, None].to(tl.int64) * (PLAN.split * N) + column
    gate = tl.zeros(mask.shape, tl.float32)
    up = tl.zeros(mask.shape, tl.float32)
    for part in tl.static_range(tl.constexpr(PLAN.split)):
        gate += tl.load(at + part * N, mask=mask, other=0.0)
        if ACTIVATION.gated:
            up += tl.load(at + part * N + 8, mask=mask, other=0.0)
    return gate, up


@triton.jit
def activate_rows(gate: tl.tensor, up: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """What `add_parts` gave, activated and rounded to the model's type."""
    ACTIVATION: tl.constexpr = PLAN.activation
    if ACTIVATION.gated:
        hidden = gated(gate, up, ACTIVATION, FAST_TANH=False)
    else:
        hidden = curve(gate, ACTIVATION, FAST_TANH=False)
    return narrow(hidden, tl.float16 if PLAN.is_fp16 else tl.bfloat16)


@triton.jit(do_not_specialize=["num_rows"])
def _requantize_kernel(
    hidden_ptr: tl.tensor,
    out: GemmInput,
    global_scale_ptr: tl.tensor,
    table_ptr: tl.tensor,
    num_rows: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    CODING: tl.constexpr = PLAN.coding
    follow_previous_kernel(CODING.features.dependent_launch, HAND_OVER=PLAN.hand_over)
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * PLAN.block.rows  # the last rows are still in L2
    if table_ptr is not None:
        num_rows = tl.load(table_ptr + 1)
        if first >= num_rows:
            return
    row = first + tl.arange(0, PLAN.block.rows)
    ok = row < num_rows
    if PLAN.split == 1:
        hidden = load_rows(hidden_ptr, row, ok, PLAN.width, CODING, PLAN.block.run)
    else:
        gate, up = add_parts(hidden_ptr, row, ok, PLAN)
        hidden = activate_rows(gate, up, PLAN)
    quantize_rows(hidden, row, ok, out, global_scale_ptr, CODING)


@dataclass(frozen=True)
class Requantize:
    launch: Launch

    def __call__(self, hidden: Tensor, routing: Routing, global_scale: Tensor | None) -> GemmInput:
        """hidden: what the first GEMM gave."""
        plan = self.launch.plan
        num_rows = hidden.shape[0]
        out = plan.coding.allocate(num_rows, hidden.device)
        # Under expert parallelism most rows are unused, which repays the wait for their count.
        table = None if routing.expert_map is None else routing.tile_table
        self.launch(math.ceil(num_rows / plan.block.rows), hidden, out, global_scale, table, num_rows)
        return out


def plan_requantize(
    coding: RowCoding, *, width: int, split: int, activation: Activation, dtype: torch.dtype, pairs: int, direct: bool
) -> Requantize:
    block = RowBlock.for_many_rows(coding) if pairs >= 256 else RowBlock.for_few_rows(coding)
    plan = RequantizePlan(
        coding, width, split, activation, is_fp16=dtype == torch.float16, block=block, hand_over=direct
    )
    launch = bind(_requantize_kernel, plan, dependent=coding.features.dependent_launch, num_warps=block.warps)
    return Requantize(launch)
