"""The values that GPTQ may round a batch of matrices to, in FP4 or in FP8."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp4_moe_kernels import Quantized
from fp4_moe_kernels.formats.codes import E2M1, E4M3, Minifloat, pack_nibbles
from fp4_moe_kernels.formats.rows import element_multipliers
from fp4_moe_kernels.formats.spec import Format
from fp4_moe_plugin.rounding.search import LARGEST_SCALE_CODE, global_scale_for, largest_magnitude

# The scales to try, counted from the last one that is too small for a block's largest weight.
_OFFSETS = {"e4m3": range(-3, 10), "e8m0": range(3)}
_FP8_BLOCK = 16  # it has no blocks, so any number will do


@dataclass(frozen=True)
class Grid:
    """A weight is `element / multiplier * unit`.

    multipliers: FP32 [matrices, scales], by a block's scale code. FP8 has one, which is 1.
    units: FP32 [matrices, outputs]. In FP8 they are the rows' scales, and in FP4 they are 1.
    """

    format: Format
    element: Minifloat
    block: int
    offsets: range
    multipliers: Tensor
    units: Tensor
    global_scales: list[Tensor | None]

    @classmethod
    def of(cls, weights: Tensor, format: Format) -> "Grid":
        """weights: floats [matrices, outputs, inputs]."""
        count, outputs, _ = weights.shape
        device = weights.device
        if format.name == "fp8":
            row_scales = (weights.abs().amax(2).float() / E4M3.largest).clamp(min=2.0**-100)
            return cls(format, E4M3, _FP8_BLOCK, range(1), torch.ones(count, 1, device=device), row_scales, [])
        global_scales = [global_scale_for(largest_magnitude(each), format, True, device) for each in weights]
        every_code = torch.arange(LARGEST_SCALE_CODE[format.scale] + 1, dtype=torch.uint8, device=device)
        multipliers = torch.stack([element_multipliers(every_code, format, scale) for scale in global_scales])
        units = torch.ones(count, outputs, device=device)
        return cls(format, E2M1, format.block, _OFFSETS[format.scale], multipliers, units, global_scales)

    def encode(self, index: int, values: Tensor, scales: Tensor) -> Quantized:
        """One of the matrices, from its values [outputs, inputs] in `units`, and its int32 scales [outputs, blocks]."""
        if self.element is E4M3:
            return Quantized(self.format, E4M3.encode(values), scales=None, row_scales=self.units[index])
        elements = values.unflatten(1, (-1, self.block)) * self.multipliers[index][scales][:, :, None]
        data = pack_nibbles(E2M1.encode(elements.flatten(1)))
        return Quantized(self.format, data, scales.to(torch.uint8), global_scale=self.global_scales[index])
