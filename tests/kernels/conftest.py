"""Fixtures that run a test on each GEMM: on the GPU that it is written for, or else in the emulator."""

import contextlib

import pytest

from fp4_moe_kernels import SWIGLU
from fp4_moe_kernels.backends.gpu.layer import TritonLayer
from fp4_moe_kernels.backends.gpu.schedule import LayerShape, schedule_for
from fp4_moe_kernels.backends.reference import ReferenceLayer
from fp4_moe_kernels.backends.selfcheck import compare
from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_kernels.gemm.blackwell import BlackwellGemm
from fp4_moe_kernels.gemm.hopper import HopperGemm
from fp4_moe_kernels.gemm.portable import PortableGemm
from fp4_moe_kernels.target import Target, target_of

# Few processors, so that each persistent program of the emulated Hopper takes several units of work.
GEMMS = {
    "portable": (PortableGemm, Target(False)),
    "hopper": (HopperGemm, Target(True, 90, 2)),
    "blackwell": (BlackwellGemm, Target(True, 100, 2)),
}


class Subject:
    """A Triton layer beside its reference. Calling it checks each half and returns the output."""

    def __init__(self, layer, reference):
        self.layer, self.reference = layer, reference

    def __call__(self, x, topk_weights, topk_ids, expert_map=None, **options):
        return compare(self.layer, self.reference, x, topk_weights, topk_ids, expert_map, **options)

    def unchecked(self, x, topk_weights, topk_ids, expert_map=None):
        return self.layer(x, topk_weights, topk_ids, expert_map)

    def schedule(self, x, topk_weights, topk_ids):
        return schedule_for(self.layer.shape, *topk_ids.shape, self.layer.shape.num_experts, x.dtype)


@pytest.fixture(params=list(GEMMS))
def gemm(request):
    return request.param


@pytest.fixture
def build(gemm, device):
    kind, target = GEMMS[gemm]
    context = contextlib.nullcontext()
    if device.type == "cuda":
        target = target_of(device)
        if gemm == "hopper" and not target.is_hopper:
            pytest.skip(f"needs sm_90, and this GPU is sm_{target.capability}")
        if gemm == "blackwell" and not target.has_fp4_cores:
            pytest.skip(f"needs sm_100 or later, and this GPU is sm_{target.capability}")
    elif gemm != "portable":
        from support.emulator import emulating

        context = emulating()

    def build(weights, activations, activation=SWIGLU, emulated=None, **options):
        formats = FORMATS[weights.format], FORMATS[activations]
        if gemm == "blackwell" and not BlackwellGemm.takes(*formats):
            pytest.skip("FP4 tensor cores do not take this pair of formats")
        chosen = kind(target if device.type == "cuda" else emulated or target, *formats)
        shape = LayerShape(chosen, weights.hidden, weights.intermediate, weights.num_experts, activation, **options)
        return Subject(TritonLayer(weights, shape), ReferenceLayer(weights, activation, formats[1]))

    with context:
        yield build
