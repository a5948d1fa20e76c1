"""What every GEMM's kernel does around its main loop: finding its work, and finishing its sums.

A unit of work is a tile of pairs, a strip of weight rows and a part of K. PLAN is a `GemmPlan`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_moe_kernels.ops.activation import activate_tile
from fp4_moe_kernels.ops.numerics import follow_previous_kernel
from fp4_moe_kernels.ops.route import Routing, local_expert, read_tile


class Work(NamedTuple):
    """One unit of work. Each field is an int32 scalar, and each range leaves out its end."""

    expert: tl.tensor
    start_row: tl.tensor  # among the sorted rows
    end_row: tl.tensor
    strip: tl.tensor
    part: tl.tensor
    start_step: tl.tensor  # along K
    end_step: tl.tensor


@triton.jit
def wait_for_tiles(routing: Routing, num_pairs: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """How many tiles of pairs there are. If nothing is sorted, `locate` does the waiting instead."""
    if PLAN.direct:
        return num_pairs
    else:
        follow_previous_kernel(PLAN.features.dependent_launch, HAND_OVER=PLAN.hand_over)
        return tl.load(routing.tile_table)


@triton.jit
def locate(unit: tl.tensor, num_tiles: tl.tensor, routing: Routing, PLAN: tl.constexpr) -> Work:
    """Units are numbered by group of tiles, then strip, then part, then tile. A pair with no expert gets no steps."""
    TILE: tl.constexpr = PLAN.tile
    ROUTER: tl.constexpr = PLAN.router
    UNITS_OF_GROUP: tl.constexpr = TILE.group * PLAN.strips * TILE.split
    STEPS: tl.constexpr = PLAN.k // TILE.step
    first_tile = unit // UNITS_OF_GROUP * TILE.group
    within = unit % UNITS_OF_GROUP
    group_size = tl.minimum(TILE.group, num_tiles - first_tile) if TILE.group > 1 else 1
    tile = first_tile + within % group_size
    strip = within // group_size // TILE.split
    part = within // group_size % TILE.split
    start_step = STEPS * part // TILE.split
    end_step = STEPS * (part + 1) // TILE.split
    if PLAN.direct:
        expert = local_expert(tl.load(routing.ids + tile), routing.expert_map, ROUTER)
        start_row = tile
        end_row = tile + 1
        follow_previous_kernel(PLAN.features.dependent_launch, HAND_OVER=PLAN.hand_over)
        is_local = expert < ROUTER.num_local
        expert = tl.where(is_local, expert, 0)
        end_step = tl.where(is_local, end_step, start_step)
    else:
        expert, start_row, end_row = read_tile(routing.tile_table, tile)
    return Work(expert, start_row, end_row, strip, part, start_step, end_step)


@triton.jit
def input_rows(row: tl.tensor, work: Work, routing: Routing, PLAN: tl.constexpr) -> tl.tensor:
    """Where the input of sorted rows lies: the first GEMM reads each pair's token, and the second the row itself."""
    if PLAN.activation is None:
        return row
    elif PLAN.direct:
        return row // PLAN.router.top_k
    else:
        return tl.load(routing.pair_of_row + row, mask=row < work.end_row, other=0) // PLAN.router.top_k


@triton.jit
def finish_tile(sums: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Scaled FP32 sums [weight rows, pairs] to what is stored, FP32 [pairs, columns]."""
    ACTIVATION: tl.constexpr = PLAN.activation
    if ACTIVATION is not None and not PLAN.leaves_sums:
        sums = activate_tile(sums, ACTIVATION, PLAN.features.ptx)
    return sums.permute(1, 0)
