"""A Triton layer beside its reference, on a chosen GEMM."""

from dataclasses import dataclass, replace

import pytest
import torch

from fp4_moe_kernels import SWIGLU
from fp4_moe_kernels.backends.gpu.layer import TritonLayer
from fp4_moe_kernels.backends.gpu.schedule import LayerShape
from fp4_moe_kernels.backends.reference import ReferenceLayer
from fp4_moe_kernels.backends.selfcheck import compare
from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_kernels.gemm.blackwell import BlackwellGemm
from fp4_moe_kernels.gemm.block_scaled import BlockScaledGemm
from fp4_moe_kernels.gemm.cdna4 import Cdna4Gemm
from fp4_moe_kernels.gemm.hopper import HopperGemm
from fp4_moe_kernels.gemm.mma import MmaGemm
from fp4_moe_kernels.gemm.portable import PortableGemm
from fp4_moe_kernels.gemm.tcgen05 import Tcgen05Gemm
from fp4_moe_kernels.target import target_of
from support.simulator.driver import install

GEMMS = {
    "portable": PortableGemm,
    "mma": MmaGemm,
    "hopper": HopperGemm,
    "blackwell": BlackwellGemm,
    "tcgen05": Tcgen05Gemm,
    "cdna4": Cdna4Gemm,
}
# With no GPU. The portable GEMM is then interpreted. The simulator knows no AMD GPU, so it gets that GEMM's source as
# built for sm_120.
SIMULATED_ON = {"mma": "sm_89", "hopper": "sm_90", "blackwell": "sm_120", "tcgen05": "sm_100", "cdna4": "sm_120"}


class Subject:
    """Calling it checks each half of the layer, and returns the output."""

    def __init__(self, gemm, weights, activation=SWIGLU, **options):
        shape = LayerShape(gemm, weights.hidden, weights.intermediate, weights.num_experts, activation, **options)
        self.layer = TritonLayer(weights, shape)
        self.reference = ReferenceLayer(weights, activation, gemm.input_format)

    def __call__(self, x, topk_weights, topk_ids, expert_map=None, **options):
        return compare(self.layer, self.reference, x, topk_weights, topk_ids, expert_map, **options)

    def unchecked(self, x, topk_weights, topk_ids, expert_map=None):
        return self.layer(x, topk_weights, topk_ids, expert_map)

    def schedule(self, x, topk_weights, topk_ids, expert_map=None):
        return self.layer.schedule(x, topk_ids, expert_map)


@dataclass(frozen=True)
class Builder:
    """Makes subjects on one of `GEMMS`."""

    gemm: str
    device: torch.device

    def __call__(self, weights, activations, activation=SWIGLU, processors=None, **options):
        """With no GPU, `processors` sets the SMs that tiles are chosen for."""
        formats = FORMATS[weights.format], FORMATS[activations]
        kind = GEMMS[self.gemm]
        if issubclass(kind, BlockScaledGemm) and not kind.takes(*formats):
            pytest.skip("FP4 tensor cores do not take this pair of formats")
        if self.gemm == "cdna4" and weights.format != "mxfp4":
            pytest.skip("gfx950 has no NVFP4 product")
        if self.device.type == "cpu" and self.gemm in SIMULATED_ON:
            install(SIMULATED_ON[self.gemm])
        target = target_of(self.device, "triton")
        if self.device.type == "cpu" and self.gemm == "cdna4":
            target = replace(target, capability=0, is_cdna4=True)
        if self.device.type == "cpu" and processors:
            target = replace(target, processors=processors)
        if self.gemm == "hopper" and not target.is_hopper:
            pytest.skip(f"needs sm_90, and this GPU is sm_{target.capability}")
        if self.gemm == "mma" and not MmaGemm.takes(target, formats[1]):
            pytest.skip(f"needs sm_80 or later, and sm_89 for fp8; this GPU is sm_{target.capability}")
        if self.gemm == "blackwell" and (target.has_tensor_memory or not target.has_fp4_cores):
            pytest.skip(f"needs sm_120 or sm_121, and this GPU is sm_{target.capability}")
        if self.gemm == "tcgen05" and not target.has_tensor_memory:
            pytest.skip(f"needs sm_100, sm_103 or sm_110, and this GPU is sm_{target.capability}")
        if self.gemm == "cdna4" and not target.is_cdna4:
            pytest.skip("needs gfx950")
        return Subject(kind(target, *formats), weights, activation, **options)
