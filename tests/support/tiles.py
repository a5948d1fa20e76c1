"""The GEMM tiles that the product can choose, found by asking its schedule, and a way to put one on a small layer."""

import contextlib
import itertools
from dataclasses import dataclass, field, fields, replace
from unittest import mock

import torch
import triton

from fp4_moe_kernels import SWIGLU
from fp4_moe_kernels.backends.gpu.schedule import LayerShape, schedule_for
from fp4_moe_kernels.experts import GEMMS, best_gemm
from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_kernels.gemm.base import GroupedGemm, Problem, Product
from fp4_moe_kernels.ops.launch import bind
from fp4_moe_kernels.target import Target
from support.offline import GPUS

SIMULATED_GPUS = ("sm_80", "sm_89", "sm_90", "sm_120")
# Fields of a plan that say what is multiplied, or what runs next, and not how.
_NOT_TILING = {field.name for field in fields(Problem)} - {"tile_rows", "direct"} | {"columns", "hand_over"}


@dataclass(frozen=True)
class Model:
    hidden: int
    intermediate: int
    experts: int
    top_k: int


MODELS = (
    Model(hidden=2048, intermediate=768, experts=128, top_k=8),  # Qwen3-30B
    Model(hidden=7168, intermediate=256, experts=256, top_k=8),  # DeepSeek-V3 on 8 ranks
    Model(hidden=4096, intermediate=14336, experts=8, top_k=2),  # Mixtral 8x7B
    Model(hidden=2880, intermediate=2880, experts=128, top_k=4),  # gpt-oss-120b
    # Narrow experts split K in three or four, also where the pairs are sorted.
    Model(hidden=4096, intermediate=128, experts=8, top_k=2),
    Model(hidden=7168, intermediate=128, experts=8, top_k=2),
)
BATCHES = tuple(4**power for power in range(8)) + (2, 8, 32, 128, 512)


@dataclass(frozen=True)
class Tile:
    """All that shapes a GEMM's code, but for the layer's sizes and activation. The last three are an example."""

    gpu: str
    name: str
    weights: str
    operand: torch.dtype
    tiling: tuple  # (name, value) of the plan's fields and the launch options
    gemm: GroupedGemm = field(compare=False)
    dtype: torch.dtype = field(compare=False)
    product: Product = field(compare=False)

    @property
    def plan(self):
        return self.product.launch.plan

    @property
    def is_persistent(self):
        return self.product.most_programs != Product.most_programs

    def describes(self, product):
        return self == _tile(self.gpu, self.gemm, self.dtype, product)

    def __str__(self):
        words = [self.gpu, self.name, self.weights, self.gemm.activations.name]
        if self.dtype == torch.float16:
            words.append("fp16")
        words.append(f"rows{self.plan.tile_rows}")
        if self.plan.direct:
            words.append("direct")
        shown = ("team_rows", "split", "group", "step")
        return "-".join(words + [f"{name}{value}" for name, value in self.tiling if name in shown and value > 1])


def _gemms(gpu):
    target = Target(True, GPUS[gpu].target.arch, GPUS[gpu].processors)
    choices = itertools.product(("nvfp4", "mxfp4"), FORMATS.values(), GEMMS)
    return dict.fromkeys(best_gemm(target, FORMATS[weights], format, choice) for weights, format, choice in choices)


def _tile(gpu, gemm, dtype, product):
    launch = product.launch
    tiling = tuple(item for item in (vars(launch.plan) | launch.options).items() if item[0] not in _NOT_TILING)
    return Tile(gpu, gemm.name, gemm.weights.name, gemm.coding(0, dtype).dtype, tiling, gemm, dtype, product)


def shipped_tiles(models=MODELS, batches=BATCHES):
    """Those that these layers get on each simulated GPU, in any format and with either `gemm` option."""
    tiles = {}
    for gpu in SIMULATED_GPUS:
        for gemm, dtype in itertools.product(_gemms(gpu), (torch.bfloat16, torch.float16)):
            products = {}
            for model, tokens in itertools.product(models, batches):
                shape = LayerShape(gemm, model.hidden, model.intermediate, model.experts, SWIGLU)
                schedule = schedule_for(shape, tokens, model.top_k, model.experts, dtype)
                products |= dict.fromkeys([schedule.first, schedule.second])
            tiles |= dict.fromkeys(_tile(gpu, gemm, dtype, product) for product in products)
    return list(tiles)


@contextlib.contextmanager
def pinned(tile, programs):
    """Both GEMMs of any layer get this tile. If its kernel is persistent, it gets only so many programs."""

    def plan(gemm, problem, workload):
        resized = replace(tile.plan, **vars(problem))
        if "columns" in vars(resized):
            resized = replace(resized, columns=triton.cdiv(problem.n, resized.teams * resized.team_rows))
        launch = bind(tile.product.launch.kernel, resized, False, **tile.product.launch.options)
        return Product(launch, programs) if tile.is_persistent else Product(launch)

    schedule_for.cache_clear()
    try:
        with mock.patch.multiple(type(tile.gemm), plan=plan, tile_rows=lambda *sizes: tile.plan.tile_rows):
            yield
    finally:
        schedule_for.cache_clear()
