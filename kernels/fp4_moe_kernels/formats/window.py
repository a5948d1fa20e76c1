"""Block scales of weights, brought into the range that a GEMM without FP4 cores can hold."""

import struct
from dataclasses import dataclass

import torch
from torch import Tensor

from fp4_moe_kernels.formats.codes import E2M1, E4M3, Minifloat, pack_nibbles, unpack_nibbles
from fp4_moe_kernels.formats.spec import Format


def _bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


@dataclass(frozen=True)
class ScaleWindow:
    """A scale in the window is one unsigned E5M3 byte, counted up from `least`.

    With `rounding`, each code times its scale is rounded to that type before it is multiplied.
    """

    largest: float
    least: float
    rounding: Minifloat | None

    @property
    def least_bits(self) -> int:
        return _bits(self.least)

    def decode(self, scales: Tensor, boost: int = 0) -> Tensor:
        """The FP32 values of scale bytes in this window, times 2^boost."""
        # Shifted by 20, a byte's three mantissa bits are the top three of an FP32 number's 23.
        return scales.int().bitwise_left_shift_(20).add_(self.least_bits + (boost << 23)).view(torch.float32)

    def fit(self, codes: Tensor, scales: Tensor, format: Format) -> tuple[Tensor, Tensor, Tensor]:
        """Bring a checkpoint's weights into the window.

        codes: uint8 [..., rows, K / 2]. scales: uint8 [..., rows, K / block].
        Returns codes and scale bytes of the same shapes, and each row's unit, FP32 [..., rows].

        A row's unit is the least power of two that brings its scales under the window's top. It is chosen
        by row because dead rows sit tens of binades below live ones. A scale that then falls below the
        window, zero included, is raised to the window's bottom, and its codes shrink to match.
        """
        values = format.decode_scales(scales)
        # ceil(log2(a / b)) from the FP32 bits: any excess mantissa carries into the exponent.
        excess = values.amax(-1, keepdim=True).view(torch.int32) - _bits(self.largest)
        exponent = ((excess + 0x7FFFFF) >> 23).clamp_(min=-126)
        units = ((exponent + 127) << 23).view(torch.float32)
        values = values / units
        small = values < self.least
        if small.any():
            blocks = codes.unflatten(-1, (-1, format.block // 2)).clone()
            shrunk = E2M1.decode(unpack_nibbles(blocks[small])) * (values[small] / self.least)[:, None]
            blocks[small] = pack_nibbles(E2M1.encode(shrunk))
            codes = blocks.flatten(-2)
        kept = (values.clamp_(min=self.least).view(torch.int32) - self.least_bits) >> 20
        return codes, kept.to(torch.uint8), units[..., 0]


# Every code times every scale rounds to a normal E4M3 number, or is zero.
FP8_WINDOW = ScaleWindow(largest=72.0, least=2.0**-5, rounding=E4M3)
# The products are exact in BF16, and a row's scales may span 2^31.
WIDE_WINDOW = ScaleWindow(largest=3.75, least=2.0**-30, rounding=None)


def window_for(activations: Format) -> ScaleWindow:
    """`fp8` rounds the weights on every target, so that a CPU evaluation predicts serving."""
    return FP8_WINDOW if activations.name == "fp8" else WIDE_WINDOW
