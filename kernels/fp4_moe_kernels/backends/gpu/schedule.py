"""Which kernels a batch runs, and with which tiles: a pure function of the layer's shape and the target."""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fp4_moe_kernels.activation import Activation
from fp4_moe_kernels.formats.message import TokenFormat
from fp4_moe_kernels.formats.spec import round_up
from fp4_moe_kernels.gemm.base import GemmPlan, GroupedGemm, Problem, Product, Workload
from fp4_moe_kernels.gemm.tiles import MAX_SPLIT, STEP, Tile, Tiles
from fp4_moe_kernels.ops.adapt import Adapt, plan_adapt
from fp4_moe_kernels.ops.combine import Combine, plan_combine
from fp4_moe_kernels.ops.dispatch import Dispatch, plan_dispatch
from fp4_moe_kernels.ops.requantize import Requantize, plan_requantize
from fp4_moe_kernels.ops.route import Router, most_tiles, plan_route


@dataclass(frozen=True)
class LayerShape:
    """All that decides a layer's kernels, but for the batch.

    tiles: what the caller wants for some ranges of token counts. Other batches get the GEMM's defaults.
    """

    gemm: GroupedGemm
    hidden: int
    intermediate: int
    num_experts: int
    activation: Activation
    batch_invariant: bool = False
    tiles: tuple[tuple[range, Tiles], ...] = ()

    @property
    def padded_hidden(self) -> int:
        return round_up(self.hidden, STEP)

    @property
    def padded_intermediate(self) -> int:
        """K of the second GEMM."""
        return round_up(self.intermediate, STEP)

    @property
    def presorted(self) -> bool:
        """Whether gate and up rows are stored so that the first GEMM writes in the second's column order.

        That saves `bf16` a pass. It would scatter the blocks of a block-scaled format, and it needs gate
        and up padded to 128 rows, which is accepted while it costs under 4%.
        """
        return not self.gemm.input_format.block and self.padded_intermediate <= 1.04 * self.intermediate

    @property
    def activated_width(self) -> int:
        """Columns that the first GEMM writes."""
        if self.presorted or not self.activation.gated:
            return self.padded_intermediate
        return round_up(self.intermediate, STEP // 2)


class Batch(NamedTuple):
    """What a call's kernels depend on.

    num_ids: the experts of all ranks. message: set if the tokens arrive quantized from an exchange.
    """

    tokens: int
    top_k: int
    num_ids: int
    dtype: torch.dtype
    message: TokenFormat | None = None
    has_deltas: bool = False

    @property
    def pairs(self) -> int:
        return self.tokens * self.top_k


@dataclass(frozen=True)
class Schedule:
    dispatch: Dispatch
    first: Product
    requantize: Requantize | Adapt | None
    second: Product
    combine: Combine
    output_type: torch.dtype  # of the second GEMM

    @property
    def tiles(self) -> Tiles:
        return Tiles(self.first.tile, self.second.tile)


def problems_of(shape: LayerShape, batch: Batch) -> tuple[Problem, Problem]:
    """Of the first GEMM and of the second."""
    gemm = shape.gemm
    router = Router(shape.num_experts, batch.num_ids, batch.top_k)
    first = Problem(
        n=shape.activated_width * (2 if shape.activation.gated else 1),
        k=shape.padded_hidden,
        block=gemm.weight_format.block,
        router=router,
        activation=shape.activation,
        direct=plan_route(router, batch.pairs, gemm.features).method == "direct",
        feeds_gemm=shape.presorted and gemm.input_format.element is None,
        features=gemm.features,
    )
    return first, replace(first, n=shape.padded_hidden, k=shape.padded_intermediate, activation=None, feeds_gemm=False)


def default_tiles(shape: LayerShape, batch: Batch, tile_pairs: int | None = None) -> Tiles:
    """The GEMM's own choice; or with `tile_pairs`, its choice among tiles of that many."""
    gemm = shape.gemm
    first, second = problems_of(shape, batch)
    pairs_per_expert = batch.pairs / batch.num_ids
    tile_pairs = tile_pairs or gemm.tile_pairs(pairs_per_expert, min(first.k, second.k), shape.batch_invariant)
    local_pairs = math.ceil(batch.pairs * shape.num_experts / batch.num_ids)
    workload = Workload(
        tile_pairs=tile_pairs,
        tiles=most_tiles(local_pairs, shape.num_experts, tile_pairs, first.direct),
        pairs_per_expert=pairs_per_expert,
        may_split=not shape.batch_invariant,
    )
    return Tiles(gemm.default_tile(first, workload), gemm.default_tile(second, workload))


@functools.lru_cache(maxsize=1024)
def schedule_for(shape: LayerShape, batch: Batch) -> Schedule:
    chosen = next((tiles for tokens, tiles in shape.tiles if batch.tokens in tokens), None)
    return schedule_with(shape, batch, chosen or default_tiles(shape, batch))


def schedule_with(shape: LayerShape, batch: Batch, tiles: Tiles) -> Schedule:
    gemm = shape.gemm
    first, second = problems_of(shape, batch)
    route = plan_route(first.router, batch.pairs, gemm.features)
    tokens_coding = gemm.coding(shape.padded_hidden, batch.dtype)
    first_plan = GemmPlan(**vars(replace(first, has_deltas=batch.has_deltas)), tile=tiles.first)
    requantize: Requantize | Adapt | None = None
    if not first.feeds_gemm or first_plan.leaves_sums:
        hidden_coding = gemm.coding(shape.padded_intermediate, batch.dtype)
        requantize = plan_requantize(
            replace(hidden_coding, order=None) if shape.presorted else hidden_coding,
            width=shape.activated_width,
            split=tiles.first.split,
            activation=shape.activation,
            dtype=batch.dtype,
            pairs=batch.pairs,
            direct=first.direct,
        )
        if batch.has_deltas:
            requantize = plan_adapt(requantize.launch.plan, shape.intermediate)
    combine = plan_combine(
        first.router,
        hidden=shape.hidden,
        width=shape.padded_hidden,
        split=tiles.second.split,
        tokens=batch.tokens,
        dtype=batch.dtype,
        features=gemm.features,
    )
    return Schedule(
        dispatch=plan_dispatch(route, tokens_coding, shape.hidden, tiles.first.pairs, batch.message),
        first=gemm.product(first_plan),
        requantize=requantize,
        second=gemm.product(GemmPlan(**vars(second), tile=tiles.second)),
        combine=combine,
        output_type=gemm.value_type(batch.dtype),
    )


def distinct_batches(shape: LayerShape, largest: Batch) -> list[Batch]:
    """The smallest batch of every schedule that one up to `largest` can get.

    No default schedule comes back within a quarter more tokens, so equal ends of such a stretch hide nothing.
    """

    def schedule(tokens: int) -> Schedule:
        return schedule_for(shape, largest._replace(tokens=tokens))

    def changes(low: int, high: int) -> list[int]:
        """The counts in (low, high] whose schedule is not that of the count before."""
        if schedule(low) == schedule(high):
            return []
        if high == low + 1:
            return [high]
        middle = (low + high) // 2
        return changes(low, middle) + changes(middle, high)

    ends = {round(1.25**power) for power in range(math.ceil(math.log(largest.tokens, 1.25)))}
    ends |= {end for tokens, _ in shape.tiles for end in (tokens.start, tokens.stop) if 0 < end < largest.tokens}
    smallest = {schedule(1): 1}
    for low, high in itertools.pairwise(sorted({*ends, largest.tokens})):
        for tokens in changes(low, high):
            smallest.setdefault(schedule(tokens), tokens)
    return [largest._replace(tokens=tokens) for tokens in smallest.values()]


def check_tiles(shape: LayerShape, batch: Batch) -> None:
    """Refuse tiles of the caller's that the GEMM's kernel is not written for, before anything is launched."""
    for tokens, tiles in shape.tiles:
        if not isinstance(tokens, range) or not isinstance(tiles, Tiles):
            raise ValueError(f"tiles must map ranges of token counts to Tiles, not {tokens!r} to {tiles!r}.")
        for problem, tile in zip(problems_of(shape, batch), (tiles.first, tiles.second), strict=True):
            _check_tile(shape, problem, tile)


def _check_tile(shape: LayerShape, problem: Problem, tile: Tile) -> None:
    known = list(shape.gemm.tiles(problem))
    if replace(tile, split=1, group=1) not in known:
        raise ValueError(
            f"The {shape.gemm.name} kernel cannot take {tile} for a {problem.n} x {problem.k} matrix. "
            f"With any split and group, it takes: {'; '.join(map(str, known))}."
        )
    most_split = 1 if shape.batch_invariant else min(MAX_SPLIT, problem.k // tile.step)
    if not (1 <= tile.split <= most_split and 1 <= tile.group <= 1024):
        reason = "batch invariance" if shape.batch_invariant else f"K = {problem.k}"
        raise ValueError(f"{tile} needs a group from 1 to 1024 and, with {reason}, a split from 1 to {most_split}.")
