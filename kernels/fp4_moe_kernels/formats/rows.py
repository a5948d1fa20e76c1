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
from fp4_moe_kernels.formats.layouts import ScaleLayout
from fp4_moe_kernels.formats.spec import Format, round_up


@dataclass(frozen=True)
class Quantized:
    """Rows in one format.

    data: uint8 [rows, width / 2] of packed E2M1, or [rows, width] of E4M3; for `bf16`, the values themselves.
    scales: uint8 [rows, width / block], or flat in another `layout`; None for `fp8` and `bf16`.
    row_scales: [rows], BF16 for per-token `nvfp4` and FP32 for `fp8`; otherwise None.
    global_scale: the FP32 scalar G that static NVFP4 was multiplied by; otherwise None.
    """

    format: Format
    data: Tensor
    scales: Tensor | None
    row_scales: Tensor | None = None
    global_scale: Tensor | None = None
    layout: str = "rows"

    @property
    def scale_layout(self) -> ScaleLayout:
        assert self.format.element is not None
        return ScaleLayout(self.layout, self.data.shape[1] * 8 // self.format.element.bits // self.format.block)

    def elements(self) -> Tensor:
        """FP32 [rows, width]: the values of the codes, before any scale."""
        element = self.format.element
        if element is None:
            return self.data.float()
        return element.decode(unpack_nibbles(self.data) if element.bits == 4 else self.data)

    def dequantize(self) -> Tensor:
        """FP32 [rows, width]."""
        values = self.elements()
        scales = self.scales
        if scales is not None:
            if self.layout != "rows":
                scales = self.scale_layout.gather(scales, torch.arange(len(values), device=values.device))
            scales = self.format.decode_scales(scales)
            if self.global_scale is not None:
                scales = scales * self.global_scale.reciprocal()
            values = (values.unflatten(1, (-1, self.format.block)) * scales[..., None]).flatten(1)
        return values if self.row_scales is None else values * self.row_scales.float()[:, None]


def allocate_quantized(
    format: Format,
    rows: int,
    width: int,
    layout: ScaleLayout,
    scale_rows: int,
    global_scale: Tensor | None,
    device: torch.device,
    dtype: torch.dtype = torch.bfloat16,
) -> Quantized:
    """Uninitialized rows of `width` values.

    scale_rows: the rows that the block scales have in `layout`, padding included.
    dtype: the type of unquantized rows.
    """
    if format.element is None:
        return Quantized(format, torch.empty(rows, width, dtype=dtype, device=device), scales=None)
    data = torch.empty(rows, width * format.element.bits // 8, dtype=torch.uint8, device=device)
    scales = row_scales = None
    if format.block:
        scales = data.new_empty(scale_rows, layout.width)
        if layout.name != "rows":
            scales = scales.view(-1)
    if format.row_scale_type:
        row_scales = data.new_empty(rows, dtype=format.row_scale_type)
    return Quantized(format, data, scales, row_scales, global_scale, layout.name)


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
    if format.block:
        row_multiplier = global_scale
        if format.row_scale == "dynamic":
            row_scales = _nvfp4_row_scales(x, format)
            row_multiplier = row_scales.float().reciprocal()[:, None]
        scales = block_scales(amax, format, row_multiplier)
        if format.trials:
            assert row_multiplier is not None
            scales = _best_of_trials(blocks, amax, scales, format, row_multiplier)
        scaled = blocks * element_multipliers(scales, format, row_multiplier)[..., None]
        scales.masked_fill_(broken, E4M3_NAN if format.scale == "e4m3" else E8M0_NAN)
    else:
        row_scales = _divide(amax, E4M3.largest).clamp_(min=FP32_LEAST_NORMAL)
        row_scales = row_scales.masked_fill_(broken, math.nan)[:, 0]
        scaled = blocks / row_scales[:, None, None]
    codes = format.element.encode(scaled).mul_(~broken[..., None]).flatten(1)
    data = pack_nibbles(codes) if format.element.bits == 4 else codes
    return Quantized(format, data, scales, row_scales, global_scale)


def block_scales(amax: Tensor, format: Format, global_scale: Tensor | None) -> Tensor:
    """The scale codes of blocks with these finite maxima. NVFP4 needs its encode multiplier G."""
    assert format.element is not None
    if format.scale == "e4m3":
        assert global_scale is not None
        return E4M3.encode(global_scale * (amax * (1 / E2M1.largest)))
    exponent = ((amax.view(torch.int32) + format.exponent_carry) >> 23) - format.element.max_exponent
    return exponent.clamp_(min=0).to(torch.uint8)


def element_multipliers(scales: Tensor, format: Format, global_scale: Tensor | None) -> Tensor:
    """What each block's values are multiplied by before they are rounded."""
    if format.scale == "e8m0":
        return ((254 - scales.int()) << 23).view(torch.float32)  # 2^(127 - code)
    assert global_scale is not None
    steps = E4M3.decode(scales) * global_scale.reciprocal()
    return steps.reciprocal_().clamp_(max=FP32_MAX).masked_fill_(scales == 0, 0.0)


def _best_of_trials(blocks: Tensor, amax: Tensor, scales: Tensor, format: Format, global_scale: Tensor) -> Tensor:
    """For each block, its code in `scales` or that of one of the format's trials: the first with the least error."""
    least_error = _rounding_error(blocks, scales, format, global_scale)
    for top in format.trials:
        trial = E4M3.encode(global_scale * (amax * (1 / top)))
        error = _rounding_error(blocks, trial, format, global_scale)
        scales = trial.where(error < least_error, scales)
        least_error = error.minimum(least_error)
    return scales


def _rounding_error(blocks: Tensor, scales: Tensor, format: Format, global_scale: Tensor) -> Tensor:
    """Each block's squared error. It is summed in integers, so the order of the sum cannot change a choice."""
    size = blocks.abs().mul_(element_multipliers(scales, format, global_scale)[..., None]).clamp_(max=16)
    steps = size.sub_(E2M1.round(size)).mul_(256).int()
    return steps.mul_(steps).sum(2, dtype=torch.int32).float() * E4M3.decode(scales).square()


def _nvfp4_row_scales(x: Tensor, format: Format) -> Tensor:
    """BF16 [rows]. A row is quantized against the rounded number, so that its sender and its receiver agree."""
    largest = x.abs().nan_to_num_(nan=0.0, posinf=0.0).amax(1)
    inverse = _divide(largest, format.row_range).clamp_(min=FP32_LEAST_NORMAL)
    return inverse.masked_fill_(largest == 0, 1.0).bfloat16()


def _divide(x: Tensor, divisor: float) -> Tensor:
    # Given a Python number, PyTorch on a GPU multiplies by its reciprocal instead.
    return x / torch.full_like(x, divisor)
