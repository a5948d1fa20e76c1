"""What takes the place of `requantize` in a call with `Deltas`: it adds them to the first GEMM's sums on its way."""

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.deltas import Deltas
from fp4_moe_kernels.ops.launch import Launch, bind
from fp4_moe_kernels.ops.numerics import follow_previous_kernel, widen
from fp4_moe_kernels.ops.quantize import GemmInput, quantize_rows
from fp4_moe_kernels.ops.requantize import RequantizePlan, activate_rows, add_parts
from fp4_moe_kernels.ops.route import Routing


@dataclass(frozen=True)
class AdaptPlan(RequantizePlan):
    intermediate: int  # the columns of `Deltas.activated`, which has no padding


@triton.jit(do_not_specialize=["num_rows"])
def _adapt_kernel(
    sums_ptr: tl.tensor,
    deltas: Deltas,
    order_ptr: tl.tensor,
    out: GemmInput,
    global_scale_ptr: tl.tensor,
    routing: Routing,
    num_rows: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    CODING: tl.constexpr = PLAN.coding
    INTERMEDIATE: tl.constexpr = PLAN.intermediate
    follow_previous_kernel(CODING.features.dependent_launch, HAND_OVER=PLAN.hand_over)
    row = tl.program_id(0) * PLAN.block.rows + tl.arange(0, PLAN.block.rows)
    if routing.tile_table is None:
        ok = row < num_rows
        pair = row
    else:  # the rows past those in use belong to no pair
        ok = row < tl.load(routing.tile_table + 1)
        pair = tl.load(routing.pair_of_row + row, mask=ok, other=0)
    pair = pair[:, None].to(tl.int64)
    column = tl.arange(0, triton.next_power_of_2(CODING.width))[None, :]
    if order_ptr is not None:
        column = tl.load(order_ptr + column, mask=column < PLAN.width, other=INTERMEDIATE)
    mask = ok[:, None] & (column < INTERMEDIATE)

    gate, up = add_parts(sums_ptr, row, ok, PLAN)
    PROJECTIONS: tl.constexpr = 2 if PLAN.activation.gated else 1
    delta_at = deltas.gate_up + pair * (PROJECTIONS * INTERMEDIATE) + column
    gate += widen(tl.load(delta_at, mask=mask, other=0.0))
    if PLAN.activation.gated:
        up += widen(tl.load(delta_at + INTERMEDIATE, mask=mask, other=0.0))
    hidden = activate_rows(gate, up, PLAN)
    tl.store(deltas.activated + pair * INTERMEDIATE + column, hidden, mask=mask)
    quantize_rows(hidden, row, ok, out, global_scale_ptr, CODING)


@dataclass(frozen=True)
class Adapt:
    launch: Launch

    def __call__(
        self, sums: Tensor, deltas: Deltas, order: Tensor | None, routing: Routing, global_scale: Tensor | None
    ) -> GemmInput:
        """sums: FP32 [pairs, split, n], from the first GEMM.

        order: int32 [width], the intermediate value that each of its columns holds; None if they are in order.
        """
        plan = self.launch.plan
        num_rows = sums.shape[0]
        out = plan.coding.allocate(num_rows, sums.device)
        self.launch(math.ceil(num_rows / plan.block.rows), sums, deltas, order, out, global_scale, routing, num_rows)
        return out


def plan_adapt(requantize: RequantizePlan, intermediate: int) -> Adapt:
    plan = AdaptPlan(**vars(requantize), intermediate=intermediate)
    dependent = plan.coding.features.dependent_launch
    return Adapt(bind(_adapt_kernel, plan, dependent=dependent, num_warps=plan.block.warps))
