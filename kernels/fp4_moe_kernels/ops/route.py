"""Sorting pairs by expert, and cutting each expert's rows into tiles.

A pair is one (token, slot) of the routing. Between the two GEMMs, pairs lie in rows sorted by expert.
The tile table has four int32 words to an entry: first (tiles, rows in use), then (expert, start, end)
for each tile.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.ops.numerics import follow_previous_kernel

COUNTER_STRIDE = tl.constexpr(8)  # one counter to a 32-byte sector


@dataclass(frozen=True)
class Experts:
    """`ids` is how many experts the router chooses from; `local` of them are on this rank."""

    local: int
    ids: int
    top_k: int


@dataclass(frozen=True)
class RoutePlan:
    """method: "direct" sorts nothing, so that each pair is a tile; "scan" reads all ids once for each
    expert; "count" ranks pairs with atomics and needs `place_pairs` after it.
    """

    experts: Experts
    method: str
    chunk: int  # ids that a program reads at once
    native: bool

    @property
    def bins(self) -> int:
        return max(32, triton.next_power_of_2(self.experts.local))

    def sorters(self, pairs: int) -> int:
        if self.method == "count":
            return -(-pairs // self.chunk)
        return self.experts.local + 1 if self.method == "scan" else 0


class Routing(NamedTuple):
    """The last three are None when nothing is sorted."""

    ids: Tensor
    expert_map: Tensor | None
    pair_of_row: Tensor | None = None
    row_of_pair: Tensor | None = None
    tiles: Tensor | None = None


def plan_route(experts: Experts, pairs: int, native: bool) -> RoutePlan:
    if pairs <= experts.ids // 4:
        return RoutePlan(experts, "direct", 512, native)
    if pairs > 4096:
        return RoutePlan(experts, "count", 512, native)
    return RoutePlan(experts, "scan", 256 if pairs <= 256 else 1024 if pairs <= 1024 else 2048, native)


def most_tiles(pairs: int, experts: int, tile_rows: int, direct: bool) -> int:
    """An upper bound, since the true count stays on the device."""
    return pairs if direct else min(pairs, pairs // tile_rows + experts)


def allocate_routing(
    ids: Tensor, expert_map: Tensor | None, plan: RoutePlan, tile_rows: int
) -> tuple[Routing, Tensor | None]:
    """The empty tables, and the zeroed counters that the "count" method needs."""
    if plan.method == "direct":
        return Routing(ids, expert_map), None
    pairs, device = ids.numel(), ids.device
    table = 4 * (1 + most_tiles(pairs, plan.experts.local, tile_rows, direct=False))
    tables = (torch.empty(size, dtype=torch.int32, device=device) for size in (pairs, pairs, table))
    counts = None
    if plan.method == "count":
        counts = torch.zeros(plan.bins, COUNTER_STRIDE.value, dtype=torch.int32, device=device)
    return Routing(ids, expert_map, *tables), counts


@triton.jit
def local_expert(id: tl.tensor, map_ptr: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The expert on this rank, or `P.experts.local` for a pair that has none here."""
    E: tl.constexpr = P.experts
    ok = (id >= 0) & (id < E.ids)
    if map_ptr is not None:
        id = tl.load(map_ptr + id, ok, -1)
        ok = (id >= 0) & (id < E.local)
    return tl.where(ok, id, E.local).to(tl.int32)


@triton.jit
def load_experts(
    ids_ptr: tl.tensor, map_ptr: tl.tensor, pair: tl.tensor, pairs: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    return local_expert(tl.load(ids_ptr + pair, pair < pairs, -1), map_ptr, P)


@triton.jit
def read_tile(tiles_ptr: tl.tensor, tile: tl.tensor) -> tuple:
    entry = tiles_ptr + 4 * (tile + 1)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def list_tiles(tiles_ptr: tl.tensor, count: tl.tensor, tile_rows: tl.tensor, first: tl.tensor, step: tl.tensor) -> None:
    """Write tiles `first`, `first + step`, ... of every expert."""
    end, tiles = tl.cumsum(count), tl.cdiv(count, tile_rows)
    entry = tiles_ptr + 4 * (1 + tl.cumsum(tiles) - tiles)
    if first == 0:
        tl.store(tiles_ptr, tl.sum(tiles))
        tl.store(tiles_ptr + 1, tl.sum(count))
    for t in range(first, tl.max(tiles), step):
        start = end - count + t * tile_rows
        tl.store(entry + 4 * t, tl.arange(0, count.shape[0]), t < tiles)
        tl.store(entry + 4 * t + 1, start, t < tiles)
        tl.store(entry + 4 * t + 2, tl.minimum(end, start + tile_rows), t < tiles)


@triton.jit
def sort_pairs(
    ids_ptr: tl.tensor, map_ptr: tl.tensor, pair_of_row_ptr: tl.tensor, row_of_pair_ptr: tl.tensor,
    tiles_ptr: tl.tensor, counts_ptr: tl.tensor, pairs: tl.tensor, tile_rows: tl.tensor, P: tl.constexpr,
) -> None:  # fmt: skip
    """The work of one of the first `RoutePlan.sorters` programs of a grid."""
    program, i = tl.program_id(0), tl.arange(0, P.chunk)
    NONE: tl.constexpr = P.experts.local
    if P.method == "count":
        pair = program * P.chunk + i
        expert = load_experts(ids_ptr, map_ptr, pair, pairs, P)
        rank = tl.atomic_add(counts_ptr + COUNTER_STRIDE * expert, 1, expert < NONE, sem="relaxed")
        tl.store(row_of_pair_ptr + pair, rank, expert < NONE)
    elif P.method == "scan":
        if program == NONE:
            count = tl.full((P.bins,), 0, tl.int32)
            for first in range(0, pairs, P.chunk):
                expert = load_experts(ids_ptr, map_ptr, first + i, pairs, P)
                count += tl.histogram(expert, P.bins, expert < NONE)
            list_tiles(tiles_ptr, count, tile_rows, 0, 1)
        else:
            below, mine = tl.zeros_like(i), tl.zeros_like(i)
            for first in range(0, pairs, P.chunk):
                expert = load_experts(ids_ptr, map_ptr, first + i, pairs, P)
                below, mine = below + (expert < program), mine + (expert == program)
            row = tl.sum(below) + tl.cumsum(mine) - mine
            for first in range(0, pairs, P.chunk):
                hit = load_experts(ids_ptr, map_ptr, first + i, pairs, P) == program
                tl.store(pair_of_row_ptr + row, first + i, hit)
                tl.store(row_of_pair_ptr + first + i, row, hit)
                row += hit


@triton.jit(do_not_specialize=["tokens", "tile_rows"])
def place_pairs_kernel(
    ids_ptr: tl.tensor, map_ptr: tl.tensor, pair_of_row_ptr: tl.tensor, row_of_pair_ptr: tl.tensor,
    tiles_ptr: tl.tensor, counts_ptr: tl.tensor, tokens: tl.tensor, tile_rows: tl.tensor, P: tl.constexpr,
) -> None:  # fmt: skip
    """Ranks become rows. Their order varies from run to run; no row's value does."""
    pair = tl.program_id(0) * P.chunk + tl.arange(0, P.chunk)
    expert = load_experts(ids_ptr, map_ptr, pair, tokens * P.experts.top_k, P)
    follow_previous_kernel(False, P.native)
    count, ok = tl.load(counts_ptr + COUNTER_STRIDE * tl.arange(0, P.bins)), expert < P.experts.local
    row = tl.load(row_of_pair_ptr + pair, ok) + tl.gather(tl.cumsum(count) - count, tl.where(ok, expert, 0), 0)
    tl.store(pair_of_row_ptr + row, pair, ok)
    tl.store(row_of_pair_ptr + pair, row, ok)
    list_tiles(tiles_ptr, count, tile_rows, tl.program_id(0), tl.num_programs(0))
