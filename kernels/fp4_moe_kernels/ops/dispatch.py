"""Quantize-dispatch: one launch quantizes each token once and sorts the pairs by expert."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.formats.message import TokenFormat
from fp4_moe_kernels.ops.launch import Launch, bind
from fp4_moe_kernels.ops.numerics import follow_previous_kernel
from fp4_moe_kernels.ops.quantize import Operand, RowCoding, bulk_shape, load_rows, quantize_tile
from fp4_moe_kernels.ops.receive import message_tile
from fp4_moe_kernels.ops.route import RoutePlan, Routing, allocate_routing, place_pairs_kernel, sort_pairs


@dataclass(frozen=True)
class DispatchPlan:
    route: RoutePlan
    coding: RowCoding
    hidden: int
    rows: int  # tokens to a program
    message: TokenFormat | None  # set if the tokens come in slots, quantized by their sender


@triton.jit(do_not_specialize=["tokens", "tile_rows", "sorters"])
def _dispatch_kernel(
    x_ptr: tl.tensor, data_ptr: tl.tensor, scales_ptr: tl.tensor, row_scales_ptr: tl.tensor,
    global_ptr: tl.tensor, ids_ptr: tl.tensor, map_ptr: tl.tensor, pair_of_row_ptr: tl.tensor,
    row_of_pair_ptr: tl.tensor, tiles_ptr: tl.tensor, counts_ptr: tl.tensor, tokens: tl.tensor,
    tile_rows: tl.tensor, sorters: tl.tensor, P: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs sort; the others quantize."""
    ROUTE: tl.constexpr = P.route
    C: tl.constexpr = P.coding
    M: tl.constexpr = P.message
    follow_previous_kernel(ROUTE.method != "scan", ROUTE.native)
    if tl.program_id(0) >= sorters:
        token = (tl.program_id(0) - sorters) * P.rows + tl.arange(0, P.rows)
        ok = token < tokens
        if M is None:
            x = load_rows(x_ptr, token, ok, P.hidden, C)
            quantize_tile(x, token, ok, data_ptr, scales_ptr, row_scales_ptr, global_ptr, C)
        else:
            slot = x_ptr + token.to(tl.int64) * M.slot_size
            message_tile(slot, token, ok, data_ptr, scales_ptr, row_scales_ptr, global_ptr, M, C)
    else:
        pairs = tokens * ROUTE.experts.top_k
        sort_pairs(ids_ptr, map_ptr, pair_of_row_ptr, row_of_pair_ptr, tiles_ptr, counts_ptr, pairs, tile_rows, ROUTE)


@dataclass(frozen=True)
class Dispatch:
    main: Launch
    place: Launch | None
    tile_rows: int

    def __call__(
        self, x: Tensor, ids: Tensor, expert_map: Tensor | None, global_scale: Tensor | None
    ) -> tuple[Operand, Routing]:
        """x: [tokens, hidden]; ids: [tokens, top_k]. The quantized tokens stay in token order."""
        plan, tokens = self.main.plan, x.shape[0]
        operand = plan.coding.allocate(tokens, x.device)
        routing, counts = allocate_routing(ids, expert_map, plan.route, self.tile_rows)
        sorters = plan.route.sorters(ids.numel())
        programs = sorters - tokens // -plan.rows
        self.main(programs, x, *operand, global_scale, *routing, counts, tokens, self.tile_rows, sorters)
        if self.place is not None:
            self.place(sorters, *routing, counts, tokens, self.tile_rows)
        return operand, routing


def plan_dispatch(
    route: RoutePlan, coding: RowCoding, hidden: int, tile_rows: int, message: TokenFormat | None
) -> Dispatch:
    counts = route.method == "count"
    rows, warps = bulk_shape(coding.width) if counts else (1, 8)
    main = bind(_dispatch_kernel, DispatchPlan(route, coding, hidden, rows, message), route.native, num_warps=warps)
    return Dispatch(main, bind(place_pairs_kernel, route, route.native) if counts else None, tile_rows)
