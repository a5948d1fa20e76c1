"""Quantize-dispatch: one launch quantizes each token once and sorts the pairs by expert."""

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.formats.message import TokenFormat
from fp4_moe_kernels.ops.launch import Launch, bind
from fp4_moe_kernels.ops.numerics import follow_previous_kernel
from fp4_moe_kernels.ops.quantize import GemmInput, RowBlock, RowCoding, load_rows, quantize_rows
from fp4_moe_kernels.ops.receive import message_tile
from fp4_moe_kernels.ops.route import RoutePlan, Routing, allocate_routing, place_pairs_kernel, sort_pairs


@dataclass(frozen=True)
class DispatchPlan:
    route: RoutePlan
    coding: RowCoding
    hidden: int
    block: RowBlock
    message: TokenFormat | None  # set if the tokens come in slots, quantized by their sender


@triton.jit(do_not_specialize=["num_tokens", "tile_pairs", "sorters"])
def _dispatch_kernel(
    x_ptr: tl.tensor,
    out: GemmInput,
    global_scale_ptr: tl.tensor,
    routing: Routing,
    counts_ptr: tl.tensor,
    num_tokens: tl.tensor,
    tile_pairs: tl.tensor,
    sorters: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """The first `sorters` programs sort; the others quantize."""
    ROUTE: tl.constexpr = PLAN.route
    CODING: tl.constexpr = PLAN.coding
    MESSAGE: tl.constexpr = PLAN.message
    follow_previous_kernel(ROUTE.features.dependent_launch, HAND_OVER=ROUTE.method != "scan")
    if tl.program_id(0) >= sorters:
        token = (tl.program_id(0) - sorters) * PLAN.block.rows + tl.arange(0, PLAN.block.rows)
        ok = token < num_tokens
        if MESSAGE is None:
            x = load_rows(x_ptr, token, ok, PLAN.hidden, CODING, PLAN.block.run)
            quantize_rows(x, token, ok, out, global_scale_ptr, CODING)
        else:
            slot = x_ptr + token.to(tl.int64) * MESSAGE.slot_size
            message_tile(slot, token, ok, out.data, out.block_scales, out.row_scales, global_scale_ptr, MESSAGE, CODING)
    else:
        sort_pairs(routing, counts_ptr, num_tokens * ROUTE.router.top_k, tile_pairs, ROUTE)


@dataclass(frozen=True)
class Dispatch:
    main: Launch
    place: Launch | None
    tile_pairs: int

    def __call__(
        self, x: Tensor, ids: Tensor, expert_map: Tensor | None, global_scale: Tensor | None
    ) -> tuple[GemmInput, Routing]:
        """x: [tokens, hidden]; ids: [tokens, top_k]. The quantized tokens stay in token order."""
        plan = self.main.plan
        num_tokens = x.shape[0]
        out = plan.coding.allocate(num_tokens, x.device)
        routing, counts = allocate_routing(ids, expert_map, plan.route, self.tile_pairs)
        sorters = plan.route.sorters(ids.numel())
        programs = sorters + math.ceil(num_tokens / plan.block.rows)
        self.main(programs, x, out, global_scale, routing, counts, num_tokens, self.tile_pairs, sorters)
        if self.place is not None:
            self.place(sorters, routing, counts, num_tokens, self.tile_pairs)
        return out, routing


def plan_dispatch(
    route: RoutePlan, coding: RowCoding, hidden: int, tile_pairs: int, message: TokenFormat | None
) -> Dispatch:
    dependent = route.features.dependent_launch
    if route.method == "count":
        block = RowBlock.for_many_rows(coding)
        place = bind(place_pairs_kernel, route, dependent=dependent)
    else:
        # With more threads than words to load, Triton 3.6 reduces over the wrong lanes, and the scales are wrong.
        block = RowBlock(rows=1, warps=min(8, triton.next_power_of_2(coding.width) // 64))
        place = None
    plan = DispatchPlan(route, coding, hidden, block, message)
    return Dispatch(bind(_dispatch_kernel, plan, dependent=dependent, num_warps=block.warps), place, tile_pairs)
