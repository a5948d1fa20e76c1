"""Rounding and conversion inside kernels.

Each hardware shortcut sits in one small function beside a portable twin that gives the same bits.
`NATIVE` selects the instructions of sm_90 and later. The interpreter needs twins of its own, since it
truncates to BF16 and does not fuse `tl.fma`.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fp4_moe_kernels.formats import codes

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
NAN_BITS = tl.constexpr(0x7FC00000)
EXPONENT_BITS = tl.constexpr(codes.FP32_EXPONENT_BITS)


@triton.jit
def follow_previous_kernel(HAND_OVER: tl.constexpr, NATIVE: tl.constexpr) -> None:
    """Programmatic dependent launch: wait for the input, then perhaps let the next grid start.

    The layer's arguments are final once its first kernel has waited, so later ones may read them early.
    Where these calls stand is part of correctness; move one only with a GPU to test on.
    """
    if NATIVE:
        gdc_wait()
        if HAND_OVER:
            gdc_launch_dependents()


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """To FP32, exactly."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        return from_bits(x.to(tl.uint16, bitcast=True).to(tl.int32) << 16)
    else:
        return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """From FP32 to TYPE, to nearest with ties to even."""
    if INTERPRETED and tl.bfloat16 == TYPE:
        bits = bits_of(x)
        rounded = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        return rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(TYPE)


@triton.jit
def binade_of(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The power of two that sets the spacing of KIND's codes around x."""
    return tl.maximum(from_bits(bits_of(x) & EXPONENT_BITS), 2.0**KIND.min_exponent)


@triton.jit
def round_to(x: tl.tensor, KIND: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """The nearest value of a `Minifloat`, in FP32. The sign of a zero may be lost."""
    if NATIVE and KIND.bits == 8:
        return x.to(tl.float8e4nv).to(tl.float32)
    else:
        x = tl.clamp(x, -KIND.largest, KIND.largest)
        magic = binade_of(x, KIND) * (1.5 * 2.0 ** (23 - KIND.mantissa_bits))  # spaced like the codes
        return (x + magic) - magic


@triton.jit
def encode(x: tl.tensor, KIND: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """The twin of `Minifloat.encode`."""
    if NATIVE and KIND.bits == 8:
        return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        SHIFT: tl.constexpr = 23 - KIND.mantissa_bits
        size = tl.minimum(tl.abs(x), KIND.largest)
        binade = bits_of(binade_of(size, KIND))
        magic = binade + (SHIFT << 23)
        steps = bits_of(size + from_bits(magic)) - magic
        code = steps + ((binade >> SHIFT) - ((127 + KIND.min_exponent) << KIND.mantissa_bits))
        return (code | (bits_of(x) >> (32 - KIND.bits) & (1 << (KIND.bits - 1)))).to(tl.uint8)


@triton.jit
def divide_rows(x: tl.tensor, divisors: tl.tensor) -> tl.tensor:
    """IEEE division of [R, K] by normal numbers [R], at four instructions an element.

    With r = fl(1 / d) and q = fl(x * r), one fused correction q - (q * d - x) * r rounds as x / d does.
    Taking the divisor's exponent out of both sides first keeps that residual from underflowing.
    """
    if INTERPRETED:
        return tl.div_rn(x, divisors[:, None])
    else:
        return divide_rows_fused(x, divisors)


@triton.jit
def divide_rows_fused(x: tl.tensor, divisors: tl.tensor) -> tl.tensor:
    power = from_bits((254 << 23) - (bits_of(divisors) & EXPONENT_BITS))
    d = divisors * power
    r = tl.div_rn(1.0, d)
    minus_x = x * (power * -1.0)[:, None]
    minus_r = tl.broadcast_to((r * -1.0)[:, None], x.shape)
    q = minus_x * minus_r
    return tl.fma(tl.fma(q, tl.broadcast_to(d[:, None], x.shape), minus_x), minus_r, q)


@triton.jit
def decode(code: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The twin of `Minifloat.decode`. At the foot of FP32's exponent, a code reads as a tiny multiple of itself."""
    code = code.to(tl.int32)
    size = code & ((1 << (KIND.bits - 1)) - 1)
    value = from_bits(size << (23 - KIND.mantissa_bits) | code >> (KIND.bits - 1) << 31) * 2.0 ** (
        126 + KIND.min_exponent
    )
    if KIND.bits == 8:
        value = from_bits(tl.where(size == 0x7F, NAN_BITS, bits_of(value)))
    return value


@triton.jit
def decode_e8m0(code: tl.tensor) -> tl.tensor:
    return from_bits(tl.where(code == 0xFF, NAN_BITS, tl.maximum(code.to(tl.int32) << 23, 1 << 22)))
