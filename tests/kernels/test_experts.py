"""`Fp4Experts`: its checks, its choice of kernels and its self-check."""

from dataclasses import replace

import pytest
import torch

from fp4_moe_kernels import SWIGLU, SWIGLU_OAI, Activation, Fp4Experts, Usage
from fp4_moe_kernels import experts as experts_module
from fp4_moe_kernels.backends.gpu.layer import TritonLayer
from fp4_moe_kernels.backends.gpu.schedule import LayerShape, distinct_batches, schedule_for
from fp4_moe_kernels.backends.selfcheck import KernelMismatchError, find_fault, require_close
from fp4_moe_kernels.experts import best_gemm
from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_kernels.gemm.hopper import HopperGemm
from fp4_moe_kernels.gemm.portable import PortableGemm
from fp4_moe_kernels.target import Target
from support import oracle
from support.cases import make_batch, make_weights

H100 = Target(True, 90, 132)


class SlightlyWrong(PortableGemm):
    name = "wrong"

    def encode(self, codes, scales):
        codes, scales, units = super().encode(codes, scales)
        return codes, scales, units * 1.01


class Uncompilable(PortableGemm):
    name = "broken"

    def plan(self, problem, workload):
        planned = super().plan(problem, workload)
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
        (89, "nvfp4", "fp8", "portable"),
        (0, "mxfp4", "mxfp4", "portable"),
        (100, "nvfp4", "nvfp4_static", "blackwell"),
        (120, "mxfp4", "mxfp8", "blackwell"),
        (100, "nvfp4", "mxfp4", "portable"),
        (100, "mxfp4", "bf16", "portable"),
    ],
)
def test_each_gpu_gets_its_gemm(capability, weights, activations, name):
    formats = Target(True, capability), FORMATS[weights], FORMATS[activations]
    assert best_gemm(*formats).name == name
    assert best_gemm(*formats, "portable").name == "portable"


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


@pytest.mark.parametrize("activations", ["nvfp4", "fp8"])
def test_the_self_check_passes_every_schedule(build, device, activations):
    weights = make_weights(experts=8, device=device, bias=torch.bfloat16)
    shape = build(weights, activations, SWIGLU_OAI).layer.shape
    assert find_fault(shape, Usage(2, num_ids=16, max_tokens=600), torch.bfloat16, device) is None


def test_the_rehearsed_batches_cover_every_batch_size():
    shape = LayerShape(HopperGemm(H100, FORMATS["nvfp4"], FORMATS["fp8"]), 2048, 768, 128, SWIGLU)
    call = 8, 128, torch.bfloat16
    rehearsed = {schedule_for(shape, tokens, *call) for tokens in distinct_batches(shape, 4096, *call)}
    assert len(rehearsed) < 20
    assert all(schedule_for(shape, tokens, *call) in rehearsed for tokens in (*range(1, 600), 2047, 4096))


def test_batch_invariance_never_splits_k():
    shape = LayerShape(HopperGemm(H100, FORMATS["nvfp4"], FORMATS["fp8"]), 7168, 256, 256, SWIGLU)
    first = [
        schedule_for(replace(shape, batch_invariant=flag), 1, 8, 256, torch.bfloat16).first for flag in (False, True)
    ]
    assert [product.launch.plan.split for product in first] == [4, 1]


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
        ({}, {"gemm": "fast"}, "auto, portable"),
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


@pytest.mark.parametrize(("release", "name"), [("3.6.0", "portable"), ("3.7.1", "portable"), ("3.10.0", "blackwell")])
def test_sm_121_gets_its_fp4_cores_only_from_a_triton_that_can_use_them(monkeypatch, release, name):
    monkeypatch.setattr("triton.__version__", release)
    formats = FORMATS["nvfp4"], FORMATS["nvfp4"]
    assert best_gemm(Target(True, 121), *formats).name == name
    assert best_gemm(Target(True, 120), *formats).name == "blackwell"
