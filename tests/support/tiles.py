"""The GEMM tiles that the product can choose or be given, found by asking it."""

import itertools
from dataclasses import dataclass, field, replace

import torch

from fp4_moe_kernels import SWIGLU, Tile, Tiles
from fp4_moe_kernels.backends.gpu.schedule import Batch, LayerShape, default_tiles, problems_of, schedule_for
from fp4_moe_kernels.experts import GEMMS, best_gemm
from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_kernels.gemm.base import GroupedGemm
from fp4_moe_kernels.target import Target
from support.offline import GPUS, batch_of, build, describe

SIMULATED_GPUS = ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120")
# The simulator knows no AMD GPU, so gfx950's own GEMM is built for another.
STAND_INS = {"gfx950": "sm_120"}


@dataclass(frozen=True)
class Model:
    hidden: int
    intermediate: int
    experts: int
    top_k: int


BENCHMARK_MODELS = (
    Model(hidden=2048, intermediate=768, experts=128, top_k=8),  # Qwen3-30B
    Model(hidden=7168, intermediate=256, experts=256, top_k=8),  # DeepSeek-V3 on 8 ranks
    Model(hidden=4096, intermediate=14336, experts=8, top_k=2),  # Mixtral 8x7B
    Model(hidden=2880, intermediate=2880, experts=128, top_k=4),  # gpt-oss-120b
)
# Narrow experts split K also where the pairs are sorted, and few experts where tiles are wide.
MODELS = (
    *BENCHMARK_MODELS,
    Model(hidden=7168, intermediate=128, experts=8, top_k=2),
    Model(hidden=2688, intermediate=128, experts=8, top_k=2),
    Model(hidden=2688, intermediate=64, experts=8, top_k=2),
)
BATCHES = tuple(2**power for power in range(15))


@dataclass(frozen=True)
class TileCase:
    """All that shapes a GEMM's code, but for the layer's sizes and activation. The last two are an example.

    Splits and groups of any size take the same paths, so a tile has 1, or else an uneven 3.
    """

    gpu: str
    name: str
    weights: str
    input_type: torch.dtype
    tile: Tile
    direct: bool
    gemm: GroupedGemm = field(compare=False)
    dtype: torch.dtype = field(compare=False)

    def __str__(self):
        tile = self.tile
        words = [self.gpu, self.name, self.weights, self.gemm.input_format.name]
        if self.dtype == torch.float16:
            words.append("fp16")
        words.append(f"{tile.pairs}x{tile.weight_rows}x{tile.step}x{tile.stages}")
        if self.direct:
            words.append("direct")
        if tile.split > 1:
            words.append("split")
        if tile.group > 1:
            words.append("group")
        return "-".join(words)


def target(gpu):
    if gpu == "gfx950":
        return Target(True, processors=GPUS[gpu].processors, is_cdna4=True)
    return Target(True, GPUS[gpu].target.arch, GPUS[gpu].processors)


def _gemms(gpu):
    choices = itertools.product(("nvfp4", "mxfp4"), FORMATS.values(), GEMMS)
    gemms = dict.fromkeys(best_gemm(target(gpu), FORMATS[weights], format, name) for weights, format, name in choices)
    return [gemm for gemm in gemms if not _has_a_twin(gpu, gemm)]


def _has_a_twin(gpu, gemm):
    """The `mma.sync` GEMM is the same code on sm_90 and sm_100 as on sm_120, and in 16 bits on sm_89 as on sm_80.

    The portable GEMM has one source for all GPUs.
    """
    if gpu in STAND_INS:
        return gemm.name == "portable"
    return gemm.name == "mma" and (gpu in ("sm_90", "sm_100") or (gpu == "sm_89" and not gemm.is_fp8))


def _tiles_of(gemm, models, batches):
    """(tile, whether nothing is sorted): the defaults, and what a caller may choose."""
    for model, tokens in itertools.product(models, batches):
        shape = LayerShape(gemm, model.hidden, model.intermediate, model.experts, SWIGLU)
        batch = Batch(tokens, model.top_k, model.experts, torch.bfloat16)
        tiles = default_tiles(shape, batch)
        for problem, tile in zip(problems_of(shape, batch), (tiles.first, tiles.second), strict=True):
            yield replace(tile, split=3 if tile.split > 1 else 1, group=3 if tile.group > 1 else 1), problem.direct
            if tokens == batches[0]:
                yield from ((choice, False) for choice in gemm.tiles(problem))


def _input_type(gemm, dtype):
    """Of what the GEMM reads. Codes of FP4 and of FP8 are both stored as uint8, but multiplied differently."""
    stored = gemm.coding(0, dtype).dtype
    return torch.float8_e4m3fn if stored == torch.uint8 and gemm.input_format.element.bits == 8 else stored


def tile_cases(models=MODELS, batches=BATCHES):
    """Those of these layers on each simulated GPU, in any format and with any `gemm` option."""
    cases = {}
    for gpu in (*SIMULATED_GPUS, *STAND_INS):
        for gemm in _gemms(gpu):
            tiles = dict.fromkeys(_tiles_of(gemm, models, batches))
            for dtype, (tile, direct) in itertools.product((torch.bfloat16, torch.float16), tiles):
                input_type = _input_type(gemm, dtype)
                cases.setdefault(
                    TileCase(gpu, gemm.name, gemm.weight_format.name, input_type, tile, direct, gemm, dtype)
                )
    return list(cases)


def compile_tiles(case):
    """(`Binary`, TTGIR) of both GEMMs on every tile that a caller may choose for this `Case`, and on one token's."""
    layer, run = build(case)
    many = 4096
    first, second = (
        list(layer.shape.gemm.tiles(problem)) for problem in problems_of(layer.shape, batch_of(case, many))
    )
    choices = [Tiles(*pair) for pair in itertools.product(first, second) if pair[0].pairs == pair[1].pairs]
    tiles = tuple((range(tokens, tokens + 1), choice) for tokens, choice in enumerate(choices, many))
    layer.shape = replace(layer.shape, tiles=tiles)
    launches = {}
    for tokens in (1, *range(many, many + len(tiles))):
        run(tokens)
        schedule = schedule_for(layer.shape, batch_of(case, tokens))
        launches |= dict.fromkeys([schedule.first.launch, schedule.second.launch])
    kernels = [(launch.plan, kernel) for launch in launches for kernel in launch._compiled.values()]
    return [(describe(kernel, plan), kernel.asm["ttgir"]) for plan, kernel in kernels]
