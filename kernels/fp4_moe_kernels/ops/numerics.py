"""Rounding and conversion inside kernels.

Each hardware shortcut sits in one small function beside a portable twin that gives the same bits, and the
target's `Features` choose between them. The interpreter needs twins of its own, since it truncates to BF16 and
does not fuse `tl.fma`. KIND is a `Minifloat`.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fp4_moe_kernels.formats import codes

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
NAN_BITS = tl.constexpr(0x7FC00000)
EXPONENT_BITS = tl.constexpr(codes.FP32_EXPONENT_BITS)


@triton.jit
def follow_previous_kernel(IS_DEPENDENT: tl.constexpr, HAND_OVER: tl.constexpr) -> None:
    """Programmatic dependent launch: wait for the input, then perhaps let the next grid start.

    The layer's arguments are final once its first kernel has waited, so later ones may read them early.
    Where these calls stand is part of correctness; move one only with a GPU to test on.
    """
    if IS_DEPENDENT:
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
    """To FP32, exactly. As a shift, a BF16 that is half of a word costs one instruction and not two."""
    if x.dtype == tl.bfloat16:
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
def round_to(x: tl.tensor, KIND: tl.constexpr, HAS_FP8: tl.constexpr) -> tl.tensor:
    """The nearest value of a `Minifloat`, in FP32. The sign of a zero may be lost."""
    if HAS_FP8 and KIND.bits == 8:
        return x.to(tl.float8e4nv).to(tl.float32)
    else:
        x = tl.clamp(x, -KIND.largest, KIND.largest)
        magic = binade_of(x, KIND) * (1.5 * 2.0 ** (23 - KIND.mantissa_bits))  # spaced like the codes
        return (x + magic) - magic


@triton.jit
def encode(x: tl.tensor, KIND: tl.constexpr, HAS_FP8: tl.constexpr) -> tl.tensor:
    """The twin of `Minifloat.encode`: FP32 to uint8 codes."""
    if HAS_FP8 and KIND.bits == 8:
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
def encode_fp4_pairs(x: tl.tensor, keep: tl.tensor, E2M1: tl.constexpr, HAS_FP4: tl.constexpr) -> tl.tensor:
    """FP32 [rows, blocks, block] to uint8 [rows, blocks, block / 2] of E2M1 codes, the even element in the low nibble.

    keep: [rows, blocks, 1]. Where it is false, the block's bytes are zero.
    """
    if HAS_FP4:
        even, odd = x.reshape(x.shape[0], x.shape[1], x.shape[2] // 2, 2).split()
        return tl.inline_asm_elementwise(
            """{
            .reg .b8 b0, b1, b2, b3;
            .reg .b32 word;
            cvt.rn.satfinite.e2m1x2.f32 b0, $5, $1;
            cvt.rn.satfinite.e2m1x2.f32 b1, $6, $2;
            cvt.rn.satfinite.e2m1x2.f32 b2, $7, $3;
            cvt.rn.satfinite.e2m1x2.f32 b3, $8, $4;
            mov.b32 word, {b0, b1, b2, b3};
            and.b32 $0, word, $9;
            }""",
            constraints="=r,f,f,f,f,f,f,f,f,r",
            args=[even, odd, tl.where(keep, 0xFF, 0).to(tl.uint8)],  # the four bytes may be of different blocks
            dtype=tl.uint8,
            is_pure=True,
            pack=4,
        )
    else:
        nibbles = encode(tl.where(keep, x, 0.0), E2M1, HAS_FP8=False)
        even, odd = nibbles.reshape(x.shape[0], x.shape[1], x.shape[2] // 2, 2).split()
        return even | odd << 4


@triton.jit
def _packed_max(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("max.s16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, is_pure=True, pack=1)


@triton.jit
def largest_size(blocks: tl.tensor, FINITE_ONLY: tl.constexpr, HAS_PACKED_MAX: tl.constexpr) -> tl.tensor:
    """FP32 [rows, blocks, 1]: the largest magnitude in each block of [rows, blocks, block], of any float type.

    Magnitudes are compared as integers, which sort as the floats do, with Inf and NaN on top. With FINITE_ONLY,
    one more in the exponent makes those two negative, so that they lose.
    """
    if HAS_PACKED_MAX and blocks.dtype.primitive_bitwidth == 16:
        bias = FINITE_ONLY << blocks.dtype.fp_mantissa_width
        halves = blocks.to(tl.uint16, bitcast=True).to(tl.int32)
        low, high = halves.reshape(blocks.shape[0], blocks.shape[1], blocks.shape[2] // 2, 2).split()
        both = tl.reduce(((low | high << 16) & 0x7FFF7FFF) + bias * 0x10001, 2, _packed_max, keep_dims=True)
        largest = tl.maximum(tl.maximum(both >> 16, both << 16 >> 16), bias) - bias
        return widen(largest.to(tl.int16).to(blocks.dtype, bitcast=True))
    else:
        bias = FINITE_ONLY << 23
        largest = tl.max((bits_of(widen(blocks)) & 0x7FFFFFFF) + bias, 2, keep_dims=True)
        return from_bits(tl.maximum(largest, bias) - bias)


@triton.jit
def divide_by_constant(x: tl.tensor, DIVISOR: tl.constexpr, HAS_PTX: tl.constexpr) -> tl.tensor:
    """IEEE x / DIVISOR wherever that is a normal number, for x >= 0 and a divisor of a few bits, from 256 up."""
    if HAS_PTX:  # the remainder is exact, and the true quotient lies too far from a tie for the last rounding to err
        guess = x * (1 / DIVISOR)
        return tl.fma(tl.fma(guess, -DIVISOR, x), 1 / DIVISOR, guess)
    else:
        return tl.div_rn(x, DIVISOR)


@triton.jit
def reciprocal(x: tl.tensor, HAS_PTX: tl.constexpr) -> tl.tensor:
    """IEEE 1 / x, for x from 2^-126 to 2^126. This is NVIDIA's own sequence, less its branch for other numbers."""
    if HAS_PTX:
        guess = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
        return tl.fma(guess, tl.fma(-x, guess, 1.0), guess)
    else:
        return tl.div_rn(1.0, x)


@triton.jit
def divide_rows(x: tl.tensor, divisors: tl.tensor) -> tl.tensor:
    """FP32 x / divisors, on the way to E4M3. Each row of x has one divisor, a normal FP32 number.

    A 16-bit x is multiplied by the reciprocal in two parts, at two instructions an element. That is within 2^-43
    of the quotient before it is rounded, which gives every such x the E4M3 code that IEEE division gives.
    """
    if INTERPRETED or x.dtype == tl.float32:
        return tl.div_rn(widen(x), divisors)
    else:
        high = (1.0 - 2.0**-21) / divisors  # a little low, so that `low` is positive and -0 stays -0
        shortfall = tl.fma(-divisors, high, 1.0)
        low = high * tl.fma(shortfall, shortfall, shortfall)
        return tl.fma(widen(x), tl.broadcast_to(high, x.shape), widen(x) * low)


@triton.jit
def decode(code: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The twin of `Minifloat.decode`. At the foot of FP32's exponent, a code reads as a tiny multiple of itself."""
    code = code.to(tl.int32)
    size = code & ((1 << (KIND.bits - 1)) - 1)
    sign = code >> (KIND.bits - 1) << 31
    value = from_bits(sign | size << (23 - KIND.mantissa_bits)) * 2.0 ** (126 + KIND.min_exponent)
    if KIND.bits == 8:
        value = from_bits(tl.where(size == 0x7F, NAN_BITS, bits_of(value)))
    return value


@triton.jit
def decode_e8m0(code: tl.tensor) -> tl.tensor:
    """2^(code - 127) in FP32, where code 0 is a subnormal and 255 is NaN."""
    return from_bits(tl.where(code == 0xFF, NAN_BITS, tl.maximum(code.to(tl.int32) << 23, 1 << 22)))
