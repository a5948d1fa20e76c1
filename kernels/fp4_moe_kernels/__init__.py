"""FP4 mixture-of-experts kernels. This package needs only PyTorch and Triton."""

from fp4_moe_kernels.activation import SWIGLU, SWIGLU_OAI, Activation
from fp4_moe_kernels.experts import Fp4Experts
from fp4_moe_kernels.formats.rows import Quantized
from fp4_moe_kernels.formats.weights import ExpertWeights, Projection
from fp4_moe_kernels.quantizer import quantize
from fp4_moe_kernels.selfcheck import Usage

__all__ = [
    "SWIGLU",
    "SWIGLU_OAI",
    "Activation",
    "ExpertWeights",
    "Fp4Experts",
    "Projection",
    "Quantized",
    "Usage",
    "quantize",
]
