"""Quantized rows, and the quantizer in plain PyTorch.

Every operation here is one FP32 rounding, in an order that the Triton kernel repeats bit for bit.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp4_moe_kernels.formats.codes import (
    E2M1,
    E4M3,
    E4M3_NAN,
    E8M0_NAN,
    FP32_LEAST_NORMAL,
    FP32_MAX,
    pack_nibbles,
    unpack_nibbles,
)
from fp4_moe_kernels.formats.spec import NVFP4_RANGE, Format, round_up


@dataclass(frozen=True)
class Quantized:
    """Rows in one format.

    data: uint8 [rows, width / 2] of packed E2M1, or [rows, width] of E4M3.
    scales: uint8 [rows, width / block]; None for `fp8`.
    row_scales: [rows], BF16 for per-token `nvfp4` and FP32 for `fp8`; otherwise None.
    global_scale: the FP32 scalar G that static NVFP4 was multiplied by; otherwise None.
    """

    format: Format
    data: Tensor
    scales: Tensor | None
    row_scales: Tensor | None = None
    global_scale: Tensor | None = None

    def dequantize(self) -> Tensor:
        """FP32 [rows, width]."""
        element = self.format.element
        assert element is not None
        values = element.decode(unpack_nibbles(self.data) if element.bits == 4 else self.data)
        if self.scales is not None:
            scales = self.format.decode_scales(self.scales)
            if self.global_scale is not None:
                scales = scales * self.global_scale.reciprocal()
            values = (values.unflatten(1, (-1, self.format.block)) * scales[..., None]).flatten(1)
        return values if self.row_scales is None else values * self.row_scales.float()[:, None]


def quantize_torch(x: Tensor, format: Format, global_scale: Tensor | None = None) -> Quantized:
    """Quantize [rows, width]; a last partial block is filled with zeros.

    A block that holds NaN or Inf gets the NaN scale and a zero payload. For `fp8` the block is the row.
    """
    assert format.element is not None
    block = format.block or x.shape[1]
    x = pad(x.float(), (0, round_up(x.shape[1], block) - x.shape[1]))
    blocks = x.unflatten(1, (-1, block))
    amax = blocks.abs().amax(2)
    broken = ~amax.isfinite()
    scales = row_scales = None
    if format.scale == "e4m3":
        if format.row_scale == "dynamic":
            row_scales = _nvfp4_row_scales(x)
        multiplier = global_scale if row_scales is None else row_scales.float().reciprocal()[:, None]
        assert multiplier is not None
        scales = E4M3.encode(multiplier * (amax * (1 / E2M1.largest))).masked_fill_(broken, E4M3_NAN)
        scaled = blocks * nvfp4_element_multipliers(scales, multiplier)[..., None]
    elif format.scale == "e8m0":
        exponent = (amax.view(torch.int32) + format.exponent_carry >> 23) - format.element.max_exponent
        exponent = exponent.clamp_(min=0)
        scales = exponent.to(torch.uint8).masked_fill_(broken, E8M0_NAN)
        scaled = blocks * (254 - exponent << 23).view(torch.float32)[..., None]
    else:
        row_scales = _divide(amax, E4M3.largest).clamp_(min=FP32_LEAST_NORMAL)
        row_scales = row_scales.masked_fill_(broken, math.nan)[:, 0]
        scaled = blocks / row_scales[:, None, None]
    codes = format.element.encode(scaled).mul_(~broken[..., None]).flatten(1)
    data = pack_nibbles(codes) if format.element.bits == 4 else codes
    return Quantized(format, data, scales, row_scales, global_scale if format.row_scale == "static" else None)


def nvfp4_element_multipliers(scales: Tensor, global_scale: Tensor) -> Tensor:
    """What a block's values are multiplied by before they are rounded to E2M1."""
    steps = E4M3.decode(scales) * global_scale.reciprocal()
    return steps.reciprocal_().clamp_(max=FP32_MAX).masked_fill_(scales == 0, 0.0)


def _nvfp4_row_scales(x: Tensor) -> Tensor:
    """The row is quantized against this rounded BF16 number, so that both ends of a link use the same."""
    largest = x.abs().nan_to_num_(nan=0.0, posinf=0.0).amax(1)
    inverse = _divide(largest, NVFP4_RANGE).clamp_(min=FP32_LEAST_NORMAL)
    return inverse.masked_fill_(largest == 0, 1.0).bfloat16()


def _divide(x: Tensor, divisor: float) -> Tensor:
    # Given a Python number, PyTorch on a GPU multiplies by its reciprocal instead.
    return x / torch.full_like(x, divisor)
