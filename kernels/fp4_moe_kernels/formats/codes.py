"""The number encodings: E2M1, E4M3 and E8M0. Codes are raw `uint8`."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

E4M3_NAN = 0x7F
E8M0_NAN = 0xFF
FP32_EXPONENT_BITS = 0x7F800000
FP32_LEAST_NORMAL = 2.0**-126
FP32_MAX = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Minifloat:
    """A small sign-magnitude float with subnormals and no infinity."""

    bits: int
    mantissa_bits: int
    min_exponent: int
    largest: float

    @property
    def max_exponent(self) -> int:
        return int(math.log2(self.largest))

    def encode(self, x: Tensor) -> Tensor:
        """Round FP32 values once to the nearest code: ties to even, saturating, sign kept."""
        size = x.abs().clamp_(max=self.largest)
        least = (127 + self.min_exponent) << 23
        binade = (size.view(torch.int32) & FP32_EXPONENT_BITS).clamp_(min=least)
        # FP32 numbers near `magic` lie one code apart, so the addition rounds and counts the steps.
        shift = 23 - self.mantissa_bits
        magic = binade + (shift << 23)
        steps = size.add_(magic.view(torch.float32)).view(torch.int32).sub_(magic)
        codes_below_binade = binade.sub_(least).bitwise_right_shift_(shift)
        code = steps.add_(codes_below_binade).to(torch.uint8)
        return code.add_(x.signbit().view(torch.uint8), alpha=1 << (self.bits - 1))

    def round(self, x: Tensor) -> Tensor:
        """`decode(encode(x))` in fewer passes. The sign of a zero may be lost."""
        x = x.clamp(-self.largest, self.largest)
        binade = (x.view(torch.int32) & FP32_EXPONENT_BITS).view(torch.float32).clamp_(min=2.0**self.min_exponent)
        spaced_like_codes = 1.5 * 2.0 ** (23 - self.mantissa_bits)
        return x.add_(binade, alpha=spaced_like_codes).sub_(binade, alpha=spaced_like_codes)

    def decode(self, codes: Tensor) -> Tensor:
        """uint8 codes, one to a byte, to FP32."""
        return look_up(_values(self, codes.device), codes)


E2M1 = Minifloat(bits=4, mantissa_bits=1, min_exponent=0, largest=6.0)
E4M3 = Minifloat(bits=8, mantissa_bits=3, min_exponent=-6, largest=448.0)


@functools.cache
def _values(kind: Minifloat, device: torch.device) -> Tensor:
    """FP32 [2^bits]: the value of every code."""
    sizes = []
    for code in range(1 << (kind.bits - 1)):
        exponent, mantissa = divmod(code, 1 << kind.mantissa_bits)
        fraction = mantissa / (1 << kind.mantissa_bits)
        if exponent == 0:  # a subnormal
            size = fraction * 2.0**kind.min_exponent
        else:
            size = (1 + fraction) * 2.0 ** (exponent - 1 + kind.min_exponent)
        sizes.append(size if size <= kind.largest else math.nan)
    return torch.tensor(sizes + [-size for size in sizes], dtype=torch.float32, device=device)


def look_up(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]` for a 1-D table, without widening the index to 64 bits."""
    return table.index_select(0, index.flatten().int()).view(index.shape)


def decode_e8m0(codes: Tensor) -> Tensor:
    """2^(code - 127) in FP32, where code 0 is a subnormal."""
    value = (codes.int() << 23).clamp_(min=1 << 22).view(torch.float32)
    return value.masked_fill_(codes == E8M0_NAN, math.nan)


def pack_nibbles(codes: Tensor) -> Tensor:
    """Element 2i goes to the low nibble of byte i, element 2i + 1 to the high nibble."""
    return torch.add(codes[..., 0::2], codes[..., 1::2], alpha=16)


def unpack_nibbles(packed: Tensor) -> Tensor:
    """uint8 [..., n] to [..., 2 * n], one code to a byte."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
