"""Every GEMM tile that sm_80, sm_89, sm_90 and sm_120 can get: compiled, and executed in the simulator."""

import itertools

import pytest
import torch

from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_kernels.gemm.blackwell import BlackwellGemm
from fp4_moe_kernels.target import Target
from support.cases import make_batch, make_weights, poisoned_memory
from support.simulator.driver import install
from support.simulator.grid import WarpOrder
from support.subjects import Subject
from support.tiles import SIMULATED_GPUS, Model, pinned, shipped_tiles

TILES = {str(tile): tile for tile in shipped_tiles()}
SAMPLE = {
    "sm_80-portable-nvfp4-nvfp4-rows64",
    "sm_89-portable-mxfp4-bf16-fp16-rows16-direct",
    "sm_90-portable-nvfp4-fp8-rows64",
    "sm_90-hopper-nvfp4-fp8-rows16-direct-team_rows64-split3",
    "sm_90-hopper-mxfp4-nvfp4-rows32-team_rows128",
    "sm_90-hopper-nvfp4-fp8-rows128-team_rows128",
    "sm_90-hopper-mxfp4-bf16-fp16-rows128-team_rows64-group8",
    "sm_120-portable-mxfp4-nvfp4-rows16",
    "sm_120-blackwell-nvfp4-nvfp4-rows128-step128",
    "sm_120-blackwell-mxfp4-mxfp8-rows16-step256",
}
EXPERTS = 4
PROGRAMS = 3


def sizes_for(plan):
    """Hidden and intermediate. The first GEMM takes more steps than a pipeline has stages, and K splits unevenly."""
    if getattr(plan, "step", 128) == 256:
        return 1024, 256
    return 640, 512 if plan.split > 1 else 256


def batch_for(tile, weights):
    """Experts get a full tile and a bit, a half, a quarter and one row. One pair has no expert."""
    rows = tile.plan.tile_rows
    counts = [2, 1, 1, 1, 1] if tile.plan.direct else [rows + 2, rows // 2, rows // 4, 1, 1]
    ids = torch.tensor([3, 0, 2, 1, -1], dtype=torch.int32).repeat_interleave(torch.tensor(counts))
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))].view(-1, 2)
    x, gates, _ = make_batch(weights, len(ids), dtype=tile.dtype)
    if not tile.plan.direct:
        return x, gates, ids, None
    expert_map = torch.full((64,), -1, dtype=torch.int32)  # pairs are not sorted when they are few beside the ids
    expert_map[:EXPERTS] = torch.arange(EXPERTS)
    return x, gates, ids, expert_map


@pytest.mark.simulated
@pytest.mark.parametrize(
    "name", [name if name in SAMPLE else pytest.param(name, marks=pytest.mark.slow) for name in TILES]
)
def test_a_tile_matches_the_reference_in_both_warp_orders(name):
    tile = TILES[name]
    driver = install(tile.gpu)
    weights = make_weights(tile.weights, EXPERTS, *sizes_for(tile.plan), bias=tile.dtype)
    batch = batch_for(tile, weights)
    outputs = []
    with pinned(tile, PROGRAMS), poisoned_memory():
        subject = Subject(tile.gemm, weights)
        schedule = subject.schedule(*batch)
        for product in (schedule.first, schedule.second):
            assert tile.describes(product)
            if tile.name == "hopper":  # the batch has five tiles or more, so each program takes at least three
                assert 5 * product.launch.plan.columns >= 3 * product.most_programs
        for driver.order in WarpOrder:
            outputs.append(subject(*batch))
    assert torch.equal(*outputs)


def test_other_layers_and_batches_get_no_tile_that_is_left_out():
    sizes = itertools.product((1024, 2688, 5120), (384, 4096), ((16, 1), (64, 6)))
    models = [Model(hidden, intermediate, *routing) for hidden, intermediate, routing in sizes]
    batches = [round(1.5**power) for power in range(28)]
    assert set(shipped_tiles(models, batches)) <= set(TILES.values())


def test_every_tile_has_its_own_name_and_every_gemm_of_every_gpu_is_sampled():
    assert len(TILES) == len(shipped_tiles())
    kinds = {(tile.gpu, tile.name) for tile in TILES.values()}
    assert {(TILES[name].gpu, TILES[name].name) for name in SAMPLE} == kinds
    assert {gpu for gpu, _ in kinds} == set(SIMULATED_GPUS)


@pytest.mark.simulated
def test_the_source_of_sm_100s_mxfp8_product():
    """Only sm_100 multiplies FP4 by FP8 directly. Built for sm_120, the same source decodes both to BF16."""
    install("sm_120")
    weights = make_weights("mxfp4", 2, 256, 128)
    subject = Subject(BlackwellGemm(Target(True, 100), FORMATS["mxfp4"], FORMATS["mxfp8"]), weights)
    batch = make_batch(weights, 3)
    assert not subject.schedule(*batch).first.launch.plan.widen
    assert subject(*batch).any(1).all()
