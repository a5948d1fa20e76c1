"""Rounding to narrow float types, and reading and writing a model's own."""

import numpy as np
import torch

from fp4_moe_kernels.backends.cpu.compiler import inlined
from fp4_moe_kernels.backends.cpu.vectors import (
    Floats,
    Ints,
    at_least,
    at_most,
    bits_of,
    from_bits,
    load_floats,
    load_uint16,
    magnitude,
    store_floats,
    store_uint16,
    where,
)
from fp4_moe_kernels.formats.codes import FP32_EXPONENT_BITS

# Compiled code knows a model's type by its number here.
BF16 = 0
FP16 = 1
FP32 = 2
TYPE_NUMBERS = {torch.bfloat16: BF16, torch.float16: FP16, torch.float32: FP32}

_FP16_EXPONENT_BITS = 0x7C00
_FP16_LARGEST = 65504.0
_FP16_TO_FP32 = 2.0**112  # the ratio of the two types' exponent biases


@inlined
def size_bits(x: Floats) -> Ints:
    """The bits of |x|. They sort as the sizes do, with infinity and then NaN above every finite size."""
    return bits_of(magnitude(x))


@inlined
def round_to_grid(x: Floats, mantissa_bits: int, min_exponent: int) -> Floats:
    """To the nearest number with so many mantissa bits, ties to even, with subnormals under 2^min_exponent.

    FP32 numbers near `magic` lie one step of that grid apart, so the addition rounds. |x| must be under 2^100.
    """
    binade = at_least(bits_of(x) & FP32_EXPONENT_BITS, (127 + min_exponent) << 23)
    magic = from_bits(binade + (((23 - mantissa_bits) << 23) + (1 << 22)))
    return (x + magic) - magic


@inlined
def round_to_integer(x: Floats) -> Floats:
    """Ties to even. |x| must be under 2^22."""
    return (x + 1.5 * 2.0**23) - 1.5 * 2.0**23


@inlined
def round_to_type(x: Floats, type_number: int) -> Floats:
    """To the nearest number of a model's type, ties to even, but still held in FP32."""
    if type_number == BF16:
        bits = bits_of(x)
        # Just under half a step, plus the last kept bit, carries exactly when the value must round up.
        rounded = from_bits((bits + 0x7FFF + ((bits >> 16) & 1)) & ~0xFFFF)
        return where(size_bits(x) > FP32_EXPONENT_BITS, np.nan, rounded)
    if type_number == FP16:
        rounded = round_to_grid(at_least(at_most(x, 2.0**16), -(2.0**16)), mantissa_bits=10, min_exponent=-14)
        return where(magnitude(rounded) > _FP16_LARGEST, rounded * np.inf, rounded)
    return x


@inlined
def load_typed(address: int, index: int, type_number: int) -> Floats:
    """Sixteen values of a tensor, from element `index` on."""
    if type_number == FP32:
        return load_floats(address, 4 * index)
    bits = load_uint16(address, 2 * index)
    if type_number == BF16:
        return from_bits(bits << 16)
    size = bits & 0x7FFF
    finite = bits_of(from_bits(size << 13) * _FP16_TO_FP32)
    unsigned = where(size < _FP16_EXPONENT_BITS, finite, finite | FP32_EXPONENT_BITS)
    return from_bits(unsigned | ((bits & 0x8000) << 16))


@inlined
def store_typed(address: int, index: int, x: Floats, type_number: int) -> None:
    """Round sixteen values, and write them to a tensor from element `index` on."""
    x = round_to_type(x, type_number)
    if type_number == FP32:
        store_floats(address, 4 * index, x)
    elif type_number == BF16:
        store_uint16(address, 2 * index, bits_of(x) >> 16)
    else:
        size = (bits_of(x * (1 / _FP16_TO_FP32)) >> 13) & 0x7FFF
        store_uint16(address, 2 * index, size | ((bits_of(x) >> 16) & 0x8000))
