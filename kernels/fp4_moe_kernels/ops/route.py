"""Sorting pairs by expert, and cutting each expert's rows into tiles.

A pair is a token with one of its `top_k` choices. Between the two GEMMs, pairs lie in rows sorted by expert.
The tile table has four int32 words to an entry: first (tiles, rows in use), then (expert, start, end)
for each tile.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.ops.launch import Buffer
from fp4_moe_kernels.ops.numerics import follow_previous_kernel
from fp4_moe_kernels.target import Features

COUNTER_STRIDE = tl.constexpr(8)  # one counter to a 32-byte sector
ENTRY_WORDS = tl.constexpr(4)


@dataclass(frozen=True)
class Router:
    """The router picks `top_k` of `num_ids` experts for each token. `num_local` of them are on this rank."""

    num_local: int
    num_ids: int
    top_k: int


@dataclass(frozen=True)
class RoutePlan:
    """How pairs are sorted.

    direct: they are not, so each pair is a tile.
    scan: one program for each expert reads all the ids.
    count: pairs are ranked with atomics, and `place_pairs_kernel` must follow.
    """

    router: Router
    method: Literal["direct", "scan", "count"]
    chunk: int  # ids that a program reads at once
    features: Features

    @property
    def bins(self) -> int:
        return max(32, triton.next_power_of_2(self.router.num_local))

    def sorters(self, pairs: int) -> int:
        """How many programs sort."""
        if self.method == "count":
            return math.ceil(pairs / self.chunk)
        if self.method == "scan":
            return self.router.num_local + 1  # the last lists the tiles
        return 0


class Routing(NamedTuple):
    """ids: [tokens, top_k]. expert_map: [ids], or None. The int32 tables are None when nothing is sorted."""

    ids: Buffer
    expert_map: Buffer
    pair_of_row: Buffer = None
    row_of_pair: Buffer = None
    tile_table: Buffer = None


def plan_route(router: Router, pairs: int, features: Features) -> RoutePlan:
    if pairs <= router.num_ids // 4:
        return RoutePlan(router, "direct", chunk=512, features=features)
    for most_pairs, chunk in ((256, 256), (1024, 1024), (4096, 2048)):
        if pairs <= most_pairs:
            return RoutePlan(router, "scan", chunk=chunk, features=features)
    return RoutePlan(router, "count", chunk=512, features=features)


def most_tiles(pairs: int, experts: int, tile_pairs: int, direct: bool) -> int:
    """An upper bound, since the true count stays on the device."""
    return pairs if direct else min(pairs, pairs // tile_pairs + experts)


def allocate_routing(
    ids: Tensor, expert_map: Tensor | None, plan: RoutePlan, tile_pairs: int
) -> tuple[Routing, Tensor | None]:
    """The empty tables, and the zeroed counters that the "count" method needs."""
    if plan.method == "direct":
        return Routing(ids, expert_map), None
    pairs = ids.numel()
    entries = 1 + most_tiles(pairs, plan.router.num_local, tile_pairs, direct=False)
    routing = Routing(
        ids,
        expert_map,
        pair_of_row=ids.new_empty(pairs, dtype=torch.int32),
        row_of_pair=ids.new_empty(pairs, dtype=torch.int32),
        tile_table=ids.new_empty(ENTRY_WORDS.value * entries, dtype=torch.int32),
    )
    if plan.method == "scan":
        return routing, None
    return routing, ids.new_zeros(plan.bins, COUNTER_STRIDE.value, dtype=torch.int32)


@triton.jit
def local_expert(id: tl.tensor, expert_map_ptr: tl.tensor, ROUTER: tl.constexpr) -> tl.tensor:
    """The expert on this rank, or `ROUTER.num_local` for an id that has none here."""
    ok = (id >= 0) & (id < ROUTER.num_ids)
    if expert_map_ptr is not None:
        id = tl.load(expert_map_ptr + id, mask=ok, other=-1)
        ok = (id >= 0) & (id < ROUTER.num_local)
    return tl.where(ok, id, ROUTER.num_local).to(tl.int32)


@triton.jit
def experts_of_pairs(routing: Routing, pair: tl.tensor, num_pairs: tl.tensor, ROUTER: tl.constexpr) -> tl.tensor:
    ids = tl.load(routing.ids + pair, mask=pair < num_pairs, other=-1)
    return local_expert(ids, routing.expert_map, ROUTER)


@triton.jit
def read_tile(table_ptr: tl.tensor, tile: tl.tensor) -> tuple:
    """A tile's expert, its first sorted row, and the row after its last."""
    entry = table_ptr + ENTRY_WORDS * (tile + 1)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def list_tiles(
    table_ptr: tl.tensor, counts: tl.tensor, tile_pairs: tl.tensor, first: tl.tensor, stride: tl.tensor
) -> None:
    """Write tiles `first`, `first + stride`, ... of every expert. counts: [bins], each expert's pairs."""
    end = tl.cumsum(counts)
    tiles = tl.cdiv(counts, tile_pairs)
    first_entry = table_ptr + ENTRY_WORDS * (1 + tl.cumsum(tiles) - tiles)
    if first == 0:
        tl.store(table_ptr, tl.sum(tiles))
        tl.store(table_ptr + 1, tl.sum(counts))
    for tile in range(first, tl.max(tiles), stride):
        start = end - counts + tile * tile_pairs
        entry = first_entry + ENTRY_WORDS * tile
        tl.store(entry, tl.arange(0, counts.shape[0]), mask=tile < tiles)
        tl.store(entry + 1, start, mask=tile < tiles)
        tl.store(entry + 2, tl.minimum(end, start + tile_pairs), mask=tile < tiles)


@triton.jit
def _rank_pairs(routing: Routing, counts_ptr: tl.tensor, num_pairs: tl.tensor, PLAN: tl.constexpr) -> None:
    """Give each pair of one chunk its rank among the pairs of its expert."""
    ROUTER: tl.constexpr = PLAN.router
    # Wide loads would give the ids another layout than the atomics have, at the cost of passes through shared memory.
    pair = tl.max_contiguous(tl.program_id(0) * PLAN.chunk + tl.arange(0, PLAN.chunk), 1)
    expert = experts_of_pairs(routing, pair, num_pairs, ROUTER)
    is_local = expert < ROUTER.num_local
    rank = tl.atomic_add(counts_ptr + COUNTER_STRIDE * expert, 1, mask=is_local, sem="relaxed")
    tl.store(routing.row_of_pair + pair, rank, mask=is_local)


@triton.jit
def _count_pairs(routing: Routing, num_pairs: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """[bins]: each expert's pairs."""
    ROUTER: tl.constexpr = PLAN.router
    counts = tl.full((PLAN.bins,), 0, tl.int32)
    for first in range(0, num_pairs, PLAN.chunk):
        expert = experts_of_pairs(routing, first + tl.arange(0, PLAN.chunk), num_pairs, ROUTER)
        counts += tl.histogram(expert, PLAN.bins, expert < ROUTER.num_local)
    return counts


@triton.jit
def _place_pairs_of(own_expert: tl.tensor, routing: Routing, num_pairs: tl.tensor, PLAN: tl.constexpr) -> None:
    """Give rows to the pairs of one expert: a first pass finds where they start, and a second places them."""
    ROUTER: tl.constexpr = PLAN.router
    lane = tl.arange(0, PLAN.chunk)
    earlier = tl.zeros_like(lane)
    own = tl.zeros_like(lane)
    for first in range(0, num_pairs, PLAN.chunk):
        expert = experts_of_pairs(routing, first + lane, num_pairs, ROUTER)
        earlier += expert < own_expert
        own += expert == own_expert
    row = tl.sum(earlier) + tl.cumsum(own) - own
    for first in range(0, num_pairs, PLAN.chunk):
        is_own = experts_of_pairs(routing, first + lane, num_pairs, ROUTER) == own_expert
        tl.store(routing.pair_of_row + row, first + lane, mask=is_own)
        tl.store(routing.row_of_pair + first + lane, row, mask=is_own)
        row += is_own


@triton.jit
def sort_pairs(
    routing: Routing, counts_ptr: tl.tensor, num_pairs: tl.tensor, tile_pairs: tl.tensor, PLAN: tl.constexpr
) -> None:
    """The work of one of the first `RoutePlan.sorters` programs of a grid."""
    if PLAN.method == "count":
        _rank_pairs(routing, counts_ptr, num_pairs, PLAN)
    elif PLAN.method == "scan":
        if tl.program_id(0) == PLAN.router.num_local:
            list_tiles(routing.tile_table, _count_pairs(routing, num_pairs, PLAN), tile_pairs, first=0, stride=1)
        else:
            _place_pairs_of(tl.program_id(0), routing, num_pairs, PLAN)


@triton.jit(do_not_specialize=["num_tokens", "tile_pairs"])
def place_pairs_kernel(
    routing: Routing, counts_ptr: tl.tensor, num_tokens: tl.tensor, tile_pairs: tl.tensor, PLAN: tl.constexpr
) -> None:
    """Ranks become rows. Their order varies from run to run; no row's value does."""
    ROUTER: tl.constexpr = PLAN.router
    pair = tl.program_id(0) * PLAN.chunk + tl.arange(0, PLAN.chunk)
    expert = experts_of_pairs(routing, pair, num_tokens * ROUTER.top_k, ROUTER)
    follow_previous_kernel(PLAN.features.dependent_launch, HAND_OVER=False)
    counts = tl.load(counts_ptr + COUNTER_STRIDE * tl.arange(0, PLAN.bins))
    is_local = expert < ROUTER.num_local
    rank = tl.load(routing.row_of_pair + pair, mask=is_local)
    row = rank + tl.gather(tl.cumsum(counts) - counts, tl.where(is_local, expert, 0), 0)
    tl.store(routing.pair_of_row + row, pair, mask=is_local)
    tl.store(routing.row_of_pair + pair, row, mask=is_local)
    list_tiles(routing.tile_table, counts, tile_pairs, first=tl.program_id(0), stride=tl.num_programs(0))
