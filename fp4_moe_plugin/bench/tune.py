"""`fp4-moe bench --tune`: finding the fastest tiles for a layer on this GPU. Each is checked before it is timed."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from fp4_moe_kernels import ExpertWeights, Fp4Experts, Tile, Tiles, Usage
from fp4_moe_kernels.backends.gpu.layer import TritonLayer
from fp4_moe_kernels.backends.gpu.schedule import Batch, default_tiles, problems_of
from fp4_moe_kernels.backends.selfcheck import KernelMismatchError
from fp4_moe_kernels.gemm.base import Problem
from fp4_moe_kernels.gemm.tiles import MAX_SPLIT
from fp4_moe_plugin.bench.checks import Check
from fp4_moe_plugin.bench.report import note
from fp4_moe_plugin.bench.shapes import Shape, random_tokens, routings
from fp4_moe_plugin.bench.timing import microseconds
from fp4_moe_plugin.bench.weights import bench_weights
from fp4_moe_plugin.loading.options import Options
from fp4_moe_plugin.loading.tile_file import TileFile, TunedLayer, TunedShape, Winner, gpu_name

_LEAST_GAIN = 1.02  # two timings of one tile differ by about 1% on an H100


@dataclass(frozen=True)
class Result:
    """For one count of tokens. `tiles` is None if nothing beat the defaults."""

    tokens: int
    default_us: float
    us: float
    tiles: Tiles | None


class Tuner:
    def __init__(self, shape: Shape, weights: ExpertWeights, activations: str, gemm: str, skewed: bool) -> None:
        self.shape = shape
        self.weights = weights
        self.skewed = skewed
        self.experts = Fp4Experts(
            weights, activations, activation=shape.function, backend="triton", gemm=gemm, usage=Usage(shape.top_k)
        )
        assert isinstance(self.experts.layer, TritonLayer)
        self.layer = self.experts.layer
        self.defaults = self.layer.shape

    def tune(self, tokens: int) -> Result:
        """For the default pairs to a tile, and for half and twice as many: one GEMM's tile, then the other's."""
        device = self.weights.device
        cases = routings(self.shape, tokens, self.skewed, device)
        check = Check(self.weights, self.shape.function, random_tokens(self.shape, tokens, device), cases[0])
        steps = [functools.partial(self.experts, check.x, case.weights, case.ids) for case in cases]
        batch = Batch(tokens, self.shape.top_k, self.shape.experts, check.x.dtype)
        default = default_tiles(self.defaults, batch)
        self._use(default, tokens)
        check.halves("the default tiles", self.experts)
        checked_outputs = [steps[0]()]

        @functools.cache
        def time(tiles: Tiles) -> float:
            self._use(tiles, tokens)
            try:
                output = steps[0]()
                if not any(torch.equal(output, checked) for checked in checked_outputs):  # as when K is split otherwise
                    check.halves("these tiles", self.experts)
                    checked_outputs.append(output)
            except KernelMismatchError as error:
                note(f"left out {tiles}: {error}. Please report this, with your GPU and Triton version.")
                return math.inf
            return microseconds(steps, device)

        first, second = problems_of(self.defaults, batch)
        finalists = [default]
        for pairs in sorted({tile.pairs for tile in self.defaults.gemm.tiles(first)}):
            if default.first.pairs / 2 <= pairs <= default.first.pairs * 2:
                best = default_tiles(self.defaults, batch, pairs)
                best = min((Tiles(tile, best.second) for tile in self._candidates(first, best.first, batch)), key=time)
                best = min((Tiles(best.first, tile) for tile in self._candidates(second, best.second, batch)), key=time)
                finalists.append(best)
        best = min(finalists, key=time)
        if time(default) < _LEAST_GAIN * time(best):
            return Result(tokens, time(default), time(default), tiles=None)
        return Result(tokens, time(default), time(best), best)

    def _use(self, tiles: Tiles, tokens: int) -> None:
        self.layer.shape = replace(self.defaults, tiles=((range(tokens, tokens + 1), tiles),))

    def _candidates(self, problem: Problem, default: Tile, batch: Batch) -> Iterator[Tile]:
        """The tiles with the default's pairs. Where programs are few, each also with half and twice its split."""
        gemm = self.defaults.gemm
        yield default
        for tile in gemm.tiles(problem):
            if tile.pairs != default.pairs:
                continue
            splits = {default.split}
            if batch.pairs * problem.n / tile.weight_rows <= 4 * gemm.target.processors:
                splits |= {max(1, default.split // 2), default.split * 2}
            for split in sorted(splits):
                if split <= min(MAX_SPLIT, problem.k // tile.step):
                    yield replace(tile, split=split, group=default.group)

    def tuned_layer(self, results: Sequence[Result]) -> TunedLayer:
        shape = TunedShape.of(self.weights, self.shape.top_k, self.defaults.gemm)
        return TunedLayer(shape, tuple(winners(results)))


def winners(results: Sequence[Result]) -> Iterator[Winner]:
    """From results in rising order. Each serves the batches nearest to its own, down to 2/3 of it and up to 3/2."""
    counts = [result.tokens for result in results]
    borders = [0, *(math.isqrt(low * high) for low, high in itertools.pairwise(counts)), 2 * counts[-1]]
    for result, (below, above) in zip(results, itertools.pairwise(borders), strict=True):
        if result.tiles is not None:
            least = max(below + 1, math.ceil(result.tokens * 2 / 3))
            yield Winner(least, min(above, result.tokens * 3 // 2), result.tiles)


def tune_layers(
    path: Path,
    shapes: Mapping[str, Shape],
    options: Sequence[Options],
    tokens: Sequence[int],
    skewed: bool,
    device: torch.device,
) -> Iterator[str]:
    """A line for each result. The file is saved after each layer, and keeps the other layers that it holds."""
    gpu = gpu_name(device)
    file = TileFile.read(path, gpu) if path.exists() else TileFile(gpu)
    file.write(path)  # so that a folder that cannot be written shows at once
    for name, shape in shapes.items():
        weights = bench_weights(shape, device)
        for each in options:
            tuner = Tuner(shape, weights, each.activations, each.gemm, skewed)
            yield f"{name} with {each.activations} activations, on the {tuner.experts.kernel} kernel:"
            results = []
            for count in tokens:
                result = tuner.tune(count)
                results.append(result)
                outcome = "are best" if result.tiles is None else f"lose to tuned tiles, {result.us:.1f} us"
                yield f"{count:8} tokens: the defaults, {result.default_us:.1f} us, {outcome}"
            file = file.with_layer(tuner.tuned_layer(results))
            file.write(path)
