"""`Fp4Experts`: its checks, its choice of kernels and its self-check."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4_moe_kernels import SWIGLU, SWIGLU_OAI, Activation, Fp4Experts, Tile, Tiles, Usage
from fp4_moe_kernels import experts as experts_module
from fp4_moe_kernels.backends.gpu.layer import TritonLayer
from fp4_moe_kernels.backends.gpu.schedule import Batch, LayerShape, distinct_batches, schedule_for
from fp4_moe_kernels.backends.selfcheck import KernelMismatchError, find_fault, require_close
from fp4_moe_kernels.experts import best_gemm
from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_kernels.gemm.hopper import HopperGemm
from fp4_moe_kernels.gemm.portable import PortableGemm
from fp4_moe_kernels.target import Target, _target_of_device, target_of
from support import oracle
from support.cases import make_batch, make_weights, poisoned_memory
from support.simulator.driver import install
from support.subjects import Subject
from support.tiles import target

H100 = Target(True, 90, 132)


class SlightlyWrong(PortableGemm):
    name = "wrong"

    def encode(self, codes, scales):
        codes, scales, units = super().encode(codes, scales)
        return codes, scales, units * 1.01


class Uncompilable(PortableGemm):
    name = "broken"

    def product(self, plan):
        planned = super().product(plan)
        return replace(planned, launch=type(planned.launch)(None, planned.launch.plan, {}))


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("tokens", [0, 1, 3])
def test_both_backends(device, backend, tokens):
    weights = make_weights(device=device)
    x, gates, ids = make_batch(weights, tokens)
    got = Fp4Experts(weights, backend=backend)(x, gates.bfloat16(), ids.long())
    assert (got.shape, got.dtype) == (x.shape, x.dtype)
    oracle.assert_rows_close(got, oracle.moe(weights, "bf16", x, gates.bfloat16(), ids), 0.006)


@pytest.mark.parametrize(
    ("capability", "weights", "activations", "name"),
    [
        (90, "nvfp4", "nvfp4", "hopper"),
        (80, "nvfp4", "bf16", "mma"),
        (86, "nvfp4", "fp8", "portable"),
        (89, "nvfp4", "fp8", "mma"),
        (0, "mxfp4", "mxfp4", "portable"),
        (100, "nvfp4", "nvfp4_static", "tcgen05"),
        (103, "mxfp4", "mxfp4", "tcgen05"),
        (110, "mxfp4", "mxfp8", "tcgen05"),
        (120, "mxfp4", "mxfp8", "blackwell"),
        (100, "nvfp4", "mxfp4", "mma"),
        (100, "mxfp4", "bf16", "mma"),
    ],
)
def test_each_gpu_gets_its_gemm(capability, weights, activations, name):
    formats = Target(True, capability), FORMATS[weights], FORMATS[activations]
    assert best_gemm(*formats).name == name
    assert best_gemm(*formats, "portable").name == "portable"


@pytest.mark.parametrize(
    ("weights", "activations", "name"),
    [
        ("mxfp4", "mxfp4", "cdna4"),
        ("mxfp4", "mxfp8", "cdna4"),
        ("mxfp4", "bf16", "portable"),
        ("nvfp4", "nvfp4", "portable"),
        ("nvfp4", "mxfp4", "portable"),
    ],
)
def test_gfx950_has_a_gemm_of_its_own_for_mx_formats(weights, activations, name):
    formats = target("gfx950"), FORMATS[weights], FORMATS[activations]
    assert best_gemm(*formats).name == name
    assert best_gemm(*formats, "portable").name == "portable"


@pytest.mark.parametrize(("architecture", "is_cdna4"), [("gfx950:sramecc+:xnack-", True), ("gfx942:sramecc+", False)])
def test_gfx950_is_told_from_other_amd_gpus(monkeypatch, architecture, is_cdna4):
    properties = SimpleNamespace(major=9, minor=5, multi_processor_count=256, gcnArchName=architecture)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda device: properties)
    monkeypatch.setattr("torch.version.hip", "7.0")
    assert _target_of_device.__wrapped__(torch.device("cuda:0")) == Target(True, 0, 256, is_cdna4)


@pytest.mark.parametrize(("kind", "reason"), [(SlightlyWrong, "off by"), (Uncompilable, "TypeError")])
def test_kernels_that_fail_the_self_check_give_way_to_the_portable_ones(device, monkeypatch, kind, reason):
    monkeypatch.setattr(experts_module, "best_gemm", lambda *args: kind(*args[:3]))
    weights = make_weights(device=device)
    with pytest.warns(RuntimeWarning, match=f"{kind.name} kernels failed their self-check.*{reason}"):
        experts = Fp4Experts(weights, backend="triton")
    assert experts.kernel == "portable"
    batch = make_batch(weights, 2)
    oracle.assert_rows_close(experts(*batch), oracle.moe(weights, "bf16", *batch), 0.006)


def test_portable_kernels_that_fail_stop_the_start(device, monkeypatch):
    monkeypatch.setattr(PortableGemm, "encode", lambda self, codes, scales: (codes, scales, codes[..., 0].float()))
    with pytest.raises(KernelMismatchError, match="portable kernels failed"):
        Fp4Experts(make_weights(hidden=48, device=device), backend="triton", gemm="portable")


@pytest.mark.parametrize("activations", ["nvfp4", pytest.param("fp8", marks=pytest.mark.slow)])
def test_the_self_check_passes_every_schedule(build, device, activations):
    weights = make_weights(experts=8, device=device, bias=torch.bfloat16)
    shape = build(weights, activations, SWIGLU_OAI).layer.shape
    assert (
        find_fault(shape, Usage(2, num_ids=16, max_tokens=600 if device.type == "cuda" else 80), torch.bfloat16, device)
        is None
    )


@given(
    gpu=st.sampled_from(["sm_80", "sm_90", "sm_100", "sm_120"]),
    activations=st.sampled_from(["nvfp4", "fp8", "bf16"]),
    sizes=st.tuples(st.integers(1, 64), st.integers(1, 64)),
    experts=st.sampled_from([4, 8, 60, 128, 384]),
    top_k=st.integers(1, 4),
    ranks=st.sampled_from([1, 4]),
)
def test_the_rehearsed_batches_cover_every_batch_size(gpu, activations, sizes, experts, top_k, ranks):
    gemm = best_gemm(target(gpu), FORMATS["nvfp4"], FORMATS[activations])
    shape = LayerShape(gemm, 128 * sizes[0], 64 * sizes[1], experts // ranks, SWIGLU)
    largest = Batch(8192, top_k, experts, torch.bfloat16)
    rehearsed = {schedule_for(shape, batch) for batch in distinct_batches(shape, largest)}
    assert len(rehearsed) < 30
    for tokens in (*range(1, 200), *range(200, 8192, 97), 8192):
        assert schedule_for(shape, largest._replace(tokens=tokens)) in rehearsed


class WrongForTheLastExpert(PortableGemm):
    """As an offset that overflows would be."""

    name = "short"

    def product(self, plan):
        return super().product(replace(plan, router=replace(plan.router, num_ids=plan.router.num_ids - 1)))


def test_the_self_check_reaches_the_last_expert(device):
    gemm = WrongForTheLastExpert(target_of(device), FORMATS["nvfp4"], FORMATS["bf16"])
    fault = find_fault(LayerShape(gemm, 128, 64, 40, SWIGLU), Usage(2), None, device)
    assert "with a batch of 1, KernelMismatchError" in fault


def test_the_self_check_notices_a_last_bit_that_varies(device, monkeypatch):
    forward = TritonLayer.forward
    monkeypatch.setattr(
        TritonLayer, "forward", lambda *args: (forward(*args).view(torch.int16) ^ 1).view(args[1].dtype)
    )
    gemm = PortableGemm(target_of(device), FORMATS["nvfp4"], FORMATS["bf16"])
    assert "two runs gave different bytes" in find_fault(LayerShape(gemm, 144, 64, 2, SWIGLU), Usage(2), None, device)


@pytest.mark.simulated
def test_the_self_check_notices_a_fault_in_a_programs_second_tile():
    """With 132 SMs, each unit of so small a layer has a program to itself, unless the check crowds them."""
    driver = install("sm_90", processors=132)
    driver.edit = lambda name, text: (
        re.sub(r"(mov\.u32\s+%r\d+), %nctaid\.x;", r"\1, 9999;", text) if "gemm" in name else text
    )
    weights = make_weights(hidden=256, intermediate=128)
    gemm = HopperGemm(H100, FORMATS["nvfp4"], FORMATS["fp8"])
    with poisoned_memory():
        Subject(gemm, weights)(*make_batch(weights, 2))
        assert "is off by" in find_fault(LayerShape(gemm, 256, 128, 4, SWIGLU), Usage(2), None, weights.device)


def test_a_caller_can_choose_the_tiles_of_some_batches(device):
    weights = make_weights(hidden=384, device=device)
    wide = Tile(pairs=64, weight_rows=128, warps=8, stages=3)
    tiles = Tiles(first=replace(wide, split=3), second=wide)
    experts = Fp4Experts(weights, backend="triton", gemm="portable", tiles={range(2, 4): tiles})
    for tokens, is_chosen in ((1, False), (2, True), (3, True), (4, False)):
        x, gates, ids = make_batch(weights, tokens)
        assert (experts.layer.schedule(x, ids, None).tiles == tiles) == is_chosen
    x, gates, ids = make_batch(weights, 3)
    oracle.assert_rows_close(experts(x, gates, ids), oracle.moe(weights, "bf16", x, gates, ids), 0.006)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"warps": 2}, {}, r"portable kernel cannot take Tile\(pairs=16, weight_rows=64, warps=2.* it takes: Tile"),
        ({"split": 3}, {}, "with K = 256, a split from 1 to 2"),
        ({"split": 2}, {"batch_invariant": True}, "with batch invariance, a split from 1 to 1"),
        ({"group": 0}, {}, "a group from 1"),
        ({"pairs": 64}, {}, "the same pairs to a tile, not 64 and 16"),
        ({}, {"backend": "torch"}, "Tiles are for the triton backend"),
    ],
)
def test_bad_tiles_are_explained(device, change, options, message):
    tile = Tile(pairs=16, weight_rows=64, warps=4, stages=3)
    options = {"backend": "triton", "gemm": "portable"} | options
    with pytest.raises(ValueError, match=message):
        tiles = {range(1, 9): Tiles(replace(tile, **change), tile)}
        Fp4Experts(make_weights(hidden=256, device=device), tiles=tiles, **options)


def test_batch_invariance_never_splits_k():
    shape = LayerShape(HopperGemm(H100, FORMATS["nvfp4"], FORMATS["fp8"]), 7168, 256, 256, SWIGLU)
    batch = Batch(1, 8, 256, torch.bfloat16)
    assert schedule_for(shape, batch).first.tile.split == 4
    assert schedule_for(replace(shape, batch_invariant=True), batch).first.tile.split == 1


@pytest.mark.parametrize("activations", ["fp8", "nvfp4", "bf16"])
@pytest.mark.parametrize(
    ("format", "hidden", "intermediate"),
    [("mxfp4", 2880, 2880), ("nvfp4", 2688, 1856), ("nvfp4", 2816, 704), ("nvfp4", 2048, 384), ("nvfp4", 7168, 256)],
)
def test_weights_take_at_most_five_percent_more_than_in_the_checkpoint(format, hidden, intermediate, activations):
    weights = make_weights(format, 1, hidden, intermediate, bias=torch.bfloat16 if format == "mxfp4" else None)
    gemm = HopperGemm(H100, FORMATS[format], FORMATS[activations])
    layer = TritonLayer(weights, LayerShape(gemm, hidden, intermediate, 1, SWIGLU))
    stored = sum(t.nbytes for p in weights.projections.values() for t in vars(p).values() if t is not None)
    assert sum(parameter.nbytes for parameter in layer.parameters()) <= 1.05 * stored


def test_casting_the_model_does_not_round_the_scales():
    weights = make_weights()
    experts, batch = Fp4Experts(weights), make_batch(weights, 2)
    before = experts(*batch)
    assert torch.equal(torch.nn.Sequential(experts).half()[0](*batch), before)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"activations": "int8"}, "nvfp4, nvfp4_static, mxfp4, mxfp8, fp8, bf16"),
        ({}, {"gemm": "fast"}, "auto, mma, portable"),
        ({"input_scales": None}, {"activations": "nvfp4_static"}, "calibrated input scales"),
        ({}, {"activation": Activation(gated=False)}, "gated=True"),
        ({"format": "mxfp4"}, {}, r"gate\.scales is torch.uint8 \[4, 64, 8\], but should be .* \[4, 64, 4\]"),
    ],
)
def test_bad_layers_are_explained(change, options, message):
    with pytest.raises(ValueError, match=message):
        Fp4Experts(replace(make_weights(), **change), **options)


def test_bad_calls_are_explained():
    weights = make_weights()
    experts, (x, gates, ids) = Fp4Experts(weights), make_batch(weights, 2)
    for call, message in (
        ((x[:, :64], gates, ids), r"x \[tokens, 128\]"),
        ((x, gates[:1], ids), r"\[1, 2\] and \[2, 2\]"),
        ((x, gates, ids.float()), "int32 or int64"),
        ((x.double(), gates, ids), "bfloat16 or float16"),
        ((x, gates.repeat(1, 17), ids.repeat(1, 17)), "up to 32 experts, not 34"),
        ((x.to("meta"), gates, ids), "built for cpu"),
    ):
        with pytest.raises(ValueError, match=message):
            experts(*call)


@pytest.mark.parametrize("other", [{"activations": "fp8"}, {"activations": "nvfp4"}, {"backend": "torch"}])
def test_a_state_in_another_encoding_is_refused_before_anything_changes(other):
    weights = make_weights()
    model, batch = torch.nn.Sequential(Fp4Experts(weights)), make_batch(weights, 2)
    before = model[0](*batch)
    with pytest.raises(ValueError, match=r"This state is encoded for nvfp4 weights, .* but these experts for"):
        model.load_state_dict(torch.nn.Sequential(Fp4Experts(make_weights(seed=1), **other)).state_dict(), strict=False)
    assert torch.equal(model[0](*batch), before)


def test_the_self_check_notices_one_wrong_row_among_many_and_a_small_error_in_all():
    want = torch.randn(1000, 64, generator=torch.Generator().manual_seed(0))
    require_close("first", want.bfloat16(), want, slack=1)
    one_row = want.clone()
    one_row[7] *= 1.03
    for got in (one_row, want * 1.008):
        with pytest.raises(KernelMismatchError):
            require_close("first", got, want, slack=1)


@pytest.mark.parametrize(("release", "name"), [("3.6.0", "mma"), ("3.7.1", "mma"), ("3.10.0", "blackwell")])
def test_sm_121_gets_its_fp4_cores_only_from_a_triton_that_can_use_them(monkeypatch, release, name):
    monkeypatch.setattr("triton.__version__", release)
    formats = FORMATS["nvfp4"], FORMATS["nvfp4"]
    assert best_gemm(Target(True, 121), *formats).name == name
    assert best_gemm(Target(True, 120), *formats).name == "blackwell"
