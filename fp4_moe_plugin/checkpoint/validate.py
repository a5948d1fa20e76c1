"""What can be wrong with one tensor of an expert. Each check returns the fault in words, or None."""

import math

import torch
from torch import Tensor

from fp4_moe_kernels.formats.codes import E4M3_NAN, E8M0_NAN, FP32_LEAST_NORMAL
from fp4_moe_kernels.formats.spec import FORMATS

WIDE_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
FP8_TYPES = (*FP8, torch.float8_e8m0fnu)
LARGEST_CODE = 6.0  # of FP4
# Trained weights stay below a few hundred. An inverted NVFP4 global scale turns a largest weight w into 7e6 / w.
LARGEST_WEIGHT = 65504.0
LEAST_WEIGHT = 1e-8  # of a whole layer; single experts do die


def is_packed(dtype: torch.dtype) -> bool:
    return dtype in (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def scale_format(scales: Tensor, inputs: int, expected: str) -> str | None:
    """The weight format that these block scales imply. Plain bytes are E8M0, unless all else says E4M3."""
    if scales.dtype == torch.uint8:
        return "nvfp4" if expected == "nvfp4" and scales.shape[-1:] == (inputs // 16,) else "mxfp4"
    return {torch.float8_e4m3fn: "nvfp4", torch.float8_e8m0fnu: "mxfp4"}.get(scales.dtype)


def check_codes(codes: Tensor, outputs: int, inputs: int) -> str | None:
    if not is_packed(codes.dtype) or codes.shape != (outputs, inputs // 2):
        return f"is {describe(codes)}, but should be uint8 {[outputs, inputs // 2]}"
    return None


def check_scales(scales: Tensor, outputs: int, inputs: int, format: str) -> str | None:
    block = FORMATS[format].block
    if inputs % block:
        return f"scales rows of {inputs}, which is not a multiple of {format}'s block of {block}"
    if scale_format(scales, inputs, format) != format or scales.shape != (outputs, inputs // block):
        dtype = "float8_e4m3fn" if format == "nvfp4" else "uint8"
        return f"is {describe(scales)}, but should be {dtype} {[outputs, inputs // block]}"
    if int(scales.view(torch.uint8).max()) >= (E4M3_NAN if format == "nvfp4" else E8M0_NAN):
        return "holds a NaN or negative scale"
    return None


def check_scalar(scalar: Tensor) -> str | None:
    if scalar.dtype not in WIDE_FLOATS or scalar.numel() != 1:
        return f"is {describe(scalar)}, but should be one float32"
    if not FP32_LEAST_NORMAL <= scalar.item() < math.inf:
        return f"is {scalar.item()}, but should be positive and finite"
    return None


def largest_scale(scales: Tensor, format: str) -> float:
    """The largest value among block scales that `check_scales` has passed."""
    byte = scales.view(torch.uint8).max()  # bytes order as their values do
    if byte == 0:  # it stands for a block of zeros
        return 0.0
    return byte.view(torch.float8_e4m3fn if format == "nvfp4" else torch.float8_e8m0fnu).item()


def check_reach(largest: float) -> str | None:
    """Checks the largest weight that a matrix's scales allow."""
    if largest > LARGEST_WEIGHT:
        return f"gives weights of up to {largest:.3g}, which no model has: it is inverted or damaged"
    return None


def check_floats(values: Tensor, *shape: int) -> str | None:
    if values.dtype not in WIDE_FLOATS or values.shape != shape:
        return f"is {describe(values)}, but should be floating-point {list(shape)}"
    if not all(math.isfinite(bound) for bound in torch.aminmax(values)):
        return "holds NaN or infinity"
    return None


def check_unquantized(weights: Tensor, outputs: int, inputs: int) -> str | None:
    """Checks a matrix of floats that is to become NVFP4."""
    if inputs % FORMATS["nvfp4"].block:
        return f"has rows of {inputs}, which is not a multiple of nvfp4's block of {FORMATS['nvfp4'].block}"
    return check_floats(weights, outputs, inputs)
