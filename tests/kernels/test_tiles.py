"""Every GEMM tile that each GPU can get: compiled, and executed in the simulator."""

import itertools
from dataclasses import replace

import pytest
import torch

from fp4_moe_kernels import SWIGLU, Tiles
from fp4_moe_kernels.backends.gpu.schedule import Batch, LayerShape, schedule_for
from fp4_moe_kernels.experts import best_gemm
from fp4_moe_kernels.formats.spec import FORMATS
from support.cases import make_batch, make_weights, poisoned_memory
from support.offline import GPUS
from support.simulator.driver import install
from support.simulator.grid import WarpOrder
from support.subjects import Subject
from support.tiles import BENCHMARK_MODELS, SIMULATED_GPUS, STAND_INS, Model, target, tile_cases

CASES = {str(case): case for case in tile_cases()}
SAMPLE = {
    "sm_80-mma-nvfp4-nvfp4-64x256x128x2",
    "sm_80-portable-nvfp4-nvfp4-64x128x128x3",
    "sm_89-mma-nvfp4-fp8-8x64x128x4-direct-split",
    "sm_89-portable-mxfp4-bf16-fp16-16x64x128x3-direct-split",
    "sm_90-portable-nvfp4-nvfp4-16x64x128x3",
    "sm_80-mma-mxfp4-bf16-fp16-16x128x128x3",
    "sm_90-hopper-nvfp4-fp8-16x64x128x3-direct-split",
    "sm_90-hopper-mxfp4-nvfp4-32x128x128x3",
    "sm_90-hopper-nvfp4-fp8-128x256x128x4",
    "sm_90-hopper-mxfp4-bf16-fp16-128x256x128x4-group",
    "sm_100-portable-mxfp4-nvfp4-64x128x128x3",
    "sm_100-tcgen05-nvfp4-nvfp4-128x128x256x3",
    "sm_100-tcgen05-mxfp4-mxfp8-16x128x128x5-direct-split",
    "sm_120-mma-mxfp4-nvfp4-8x64x128x4-direct",
    "sm_120-portable-mxfp4-nvfp4-16x64x128x3",
    "sm_120-blackwell-nvfp4-nvfp4-128x128x128x3",
    "sm_120-blackwell-mxfp4-mxfp8-16x128x256x3-split",
    "gfx950-cdna4-mxfp4-mxfp4-16x128x256x2",
}
EXPERTS = 4
PROGRAMS = 3


def sizes_for(tile):
    """Hidden and intermediate. The first GEMM takes more steps than a pipeline has stages, and K splits unevenly."""
    intermediate = 4 * tile.step if tile.split > 1 else 256
    if tile.programs_per_sm:  # its last strip is then half empty
        return 640, intermediate
    steps = 6 if tile.weight_rows == 256 else max(5, tile.stages + 1)
    return steps * tile.step, intermediate


def batch_for(case, weights):
    """Experts get a full tile and a bit, a half, a quarter and one row. One pair has no expert."""
    pairs = case.tile.pairs
    counts = [2, 1, 1, 1, 1] if case.direct else [pairs + 2, pairs // 2, pairs // 4, 1, 1]
    ids = torch.tensor([3, 0, 2, 1, -1], dtype=torch.int32).repeat_interleave(torch.tensor(counts))
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))].view(-1, 2)
    x, gates, _ = make_batch(weights, len(ids), dtype=case.dtype)
    if not case.direct:
        return x, gates, ids, None
    expert_map = torch.full((64,), -1, dtype=torch.int32)  # pairs are not sorted when they are few beside the ids
    expert_map[:EXPERTS] = torch.arange(EXPERTS)
    return x, gates, ids, expert_map


@pytest.mark.simulated
@pytest.mark.parametrize(
    "name", [name if name in SAMPLE else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_a_tile_matches_the_reference_in_both_warp_orders(name):
    case = CASES[name]
    driver = install(STAND_INS.get(case.gpu, case.gpu))
    weights = make_weights(case.weights, EXPERTS, *sizes_for(case.tile), bias=case.dtype)
    batch = batch_for(case, weights)
    tiles = Tiles(case.tile, case.tile)
    gemm = replace(case.gemm, target=replace(case.gemm.target, processors=1 if case.tile.pairs < 128 else PROGRAMS))
    subject = Subject(gemm, weights, tiles=((range(1, 1000), tiles),))
    schedule = subject.schedule(*batch)
    assert schedule.tiles == tiles
    for product in (schedule.first, schedule.second):
        assert product.launch.plan.direct == case.direct
        if product.most_programs:  # the batch has five tiles or more, so each program takes at least three units
            assert 5 * product.launch.plan.strips >= 3 * product.most_programs
    outputs = []
    with poisoned_memory():
        for driver.order in WarpOrder:
            outputs.append(subject(*batch))
    assert torch.equal(*outputs)


def test_other_layers_and_batches_get_no_tile_that_is_left_out():
    sizes = itertools.product((1024, 2688, 5120), (384, 4096), ((16, 1), (64, 6)))
    models = [Model(hidden, intermediate, *routing) for hidden, intermediate, routing in sizes]
    batches = [round(2.3**power) for power in range(14)]
    assert {str(case) for case in tile_cases(models, batches)} <= set(CASES)


def test_every_tile_has_its_own_name_and_every_gemm_of_every_gpu_is_sampled():
    assert len(CASES) == len(tile_cases())
    kinds = {(case.gpu, case.name) for case in CASES.values()}
    assert {(CASES[name].gpu, CASES[name].name) for name in SAMPLE} == kinds
    assert {gpu for gpu, _ in kinds} == {*SIMULATED_GPUS, *STAND_INS}


@pytest.mark.parametrize("gpu", [gpu for gpu in GPUS if gpu.startswith("sm_")])
def test_one_token_gives_each_gemm_two_thirds_of_the_sms(gpu):
    formats = itertools.product(("nvfp4", "mxfp4"), ("nvfp4", "mxfp8", "fp8", "bf16"))
    for model, (weights, activations) in itertools.product(BENCHMARK_MODELS, formats):
        gemm = best_gemm(target(gpu), FORMATS[weights], FORMATS[activations])
        shape = LayerShape(gemm, model.hidden, model.intermediate, model.experts, SWIGLU)
        schedule = schedule_for(shape, Batch(1, model.top_k, model.experts, torch.bfloat16))
        for product in (schedule.first, schedule.second):
            assert product.units_of_work(model.top_k) >= 2 / 3 * GPUS[gpu].processors, product.launch.plan
            assert product.launch.options.get("launch_pdl", False) == (gemm.target.capability >= 90)


@pytest.mark.simulated
def test_the_mma_gemm_on_sm_100():
    """Its tiles are run for sm_120, which has the same source."""
    install("sm_100")
    weights = make_weights("mxfp4", 2, 256, 128)
    gemm = best_gemm(target("sm_100"), FORMATS["mxfp4"], FORMATS["bf16"])
    assert gemm.name == "mma"
    assert Subject(gemm, weights)(*make_batch(weights, 3)).any(1).all()


@pytest.mark.parametrize("activations", ["mxfp4", "mxfp8"])
def test_on_sm_100_few_programs_get_more_stages(activations):
    gemm = best_gemm(target("sm_100"), FORMATS["mxfp4"], FORMATS[activations])
    for model in BENCHMARK_MODELS:
        shape = LayerShape(gemm, model.hidden, model.intermediate, model.experts, SWIGLU)
        schedule = schedule_for(shape, Batch(1, model.top_k, model.experts, torch.bfloat16))
        for product in (schedule.first, schedule.second):
            is_deep = product.tile.stages in (5, 10)
            assert is_deep == (product.units_of_work(model.top_k) <= 2 * GPUS["sm_100"].processors)
