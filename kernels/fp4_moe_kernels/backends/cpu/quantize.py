"""The quantizer of `formats/rows.py`, one row at a time. It repeats that one's FP32 operations bit for bit."""

from typing import NamedTuple

import numpy as np

from fp4_moe_kernels.backends.cpu.compiler import inlined, outlined
from fp4_moe_kernels.backends.cpu.floats import BF16, round_to_grid, round_to_type, size_bits
from fp4_moe_kernels.backends.cpu.vectors import (
    LANES,
    Floats,
    at_least,
    at_most,
    bits_of,
    first_lane,
    floats,
    from_bits,
    ints,
    load_floats,
    magnitude,
    max_across,
    store_floats,
    store_one_float,
    sum_across,
    where,
)
from fp4_moe_kernels.formats.codes import E2M1, E4M3, FP32_EXPONENT_BITS, FP32_LEAST_NORMAL, FP32_MAX, Minifloat
from fp4_moe_kernels.formats.spec import Format


class Element(NamedTuple):
    """A `Minifloat`, as compiled code can read it."""

    mantissa_bits: int
    min_exponent: int
    max_exponent: int
    largest: float

    @classmethod
    def of(cls, kind: Minifloat) -> "Element":
        return cls(kind.mantissa_bits, kind.min_exponent, kind.max_exponent, kind.largest)


_E2M1 = Element.of(E2M1)
_E4M3 = Element.of(E4M3)


class Quantizer(NamedTuple):
    """A `Format`, as compiled code can read it. `block` is 16 for NVFP4, 32 for MX, and 0 if nothing is quantized."""

    block: int
    is_fp4: bool
    is_static: bool
    row_range: float
    trials: np.ndarray
    exponent_carry: int

    @classmethod
    def of(cls, format: Format) -> "Quantizer":
        return cls(
            block=format.block,
            is_fp4=format.element == E2M1,
            is_static=format.row_scale == "static",
            row_range=format.row_range,
            trials=np.array(format.trials, dtype=np.float64),
            exponent_carry=format.exponent_carry if format.scale == "e8m0" else 0,
        )


@outlined
def quantize_row(quantizer: Quantizer, global_scale: float, row: np.ndarray, block_scales: np.ndarray) -> np.float32:
    """Turn an FP32 row into its elements, in place, and return its row scale.

    block_scales: gets one FP32 scale for each 16 values. A block with NaN or Inf gets NaN, and elements of zero.
    global_scale: read by `nvfp4_static` only.
    """
    if quantizer.block == 0:
        block_scales[: len(row) // LANES] = 1
        return np.float32(1)
    if quantizer.block == 32:
        for start in range(0, len(row), 32):
            _quantize_mx_block(quantizer, row, start, block_scales)
        return np.float32(1)

    if quantizer.is_static:
        row_multiplier = floats(global_scale)
        row_scale = 1 / row_multiplier
    else:
        row_scale = _nvfp4_row_scale(row, quantizer.row_range)
        row_multiplier = 1 / row_scale
    for start in range(0, len(row), LANES):
        _quantize_nvfp4_block(quantizer.trials, row_multiplier, row, start, block_scales)
    return first_lane(row_scale)


@inlined
def _round(x: Floats, element: Element) -> Floats:
    """To the nearest number of this type: ties to even, saturating."""
    x = at_least(at_most(x, element.largest), -element.largest)
    return round_to_grid(x, element.mantissa_bits, element.min_exponent)


@inlined
def _quantize_mx_block(quantizer: Quantizer, row: np.ndarray, start: int, block_scales: np.ndarray) -> None:
    """A block of 32 is two vectors. The last block of a row may have only the first."""
    element = _E2M1 if quantizer.is_fp4 else _E4M3
    second_half = min(start + LANES, len(row) - LANES)
    largest = max_across(at_least(size_bits(load_floats(row, start)), size_bits(load_floats(row, second_half))))
    is_finite = largest < FP32_EXPONENT_BITS
    code = at_least(((largest + quantizer.exponent_carry) >> 23) - element.max_exponent, 0)
    scale = from_bits(at_least(code << 23, 1 << 22))  # 2^(code - 127), a subnormal for code 0
    multiplier = from_bits((254 - code) << 23)  # 2^(127 - code)
    for half in range(start, second_half + 1, LANES):
        store_floats(row, half, where(is_finite, _round(load_floats(row, half) * multiplier, element), 0))
        store_one_float(block_scales, half // LANES, where(is_finite, scale, np.nan))


@inlined
def _nvfp4_row_scale(row: np.ndarray, row_range: float) -> Floats:
    """In every lane: the largest finite size in the row, over `row_range`, rounded to BF16."""
    sizes = bits_of(floats(0))
    for start in range(0, len(row), LANES):
        size = size_bits(load_floats(row, start))
        sizes = at_least(sizes, where(size < FP32_EXPONENT_BITS, size, 0))
    largest = from_bits(max_across(sizes))
    return round_to_type(where(largest > 0, at_least(largest / row_range, FP32_LEAST_NORMAL), 1), BF16)


@inlined
def _quantize_nvfp4_block(
    trials: np.ndarray, row_multiplier: Floats, row: np.ndarray, start: int, block_scales: np.ndarray
) -> None:
    x = load_floats(row, start)
    largest = from_bits(max_across(size_bits(x)))
    scale = _nvfp4_scale(largest, row_multiplier, _E2M1.largest)
    if len(trials):
        least_error = _rounding_error(x, scale, row_multiplier)
        for top in trials:
            trial = _nvfp4_scale(largest, row_multiplier, top)
            error = _rounding_error(x, trial, row_multiplier)
            scale = where(error < least_error, trial, scale)
            least_error = at_most(least_error, error)
    is_finite = largest < np.inf
    store_floats(row, start, where(is_finite, _round(x * _nvfp4_multiplier(scale, row_multiplier), _E2M1), 0))
    store_one_float(block_scales, start // LANES, where(is_finite, scale, np.nan))


@inlined
def _nvfp4_scale(largest: Floats, row_multiplier: Floats, top: float) -> Floats:
    """The block scale that brings the block's largest value to about `top`."""
    return _round(row_multiplier * (largest * (1 / top)), _E4M3)


@inlined
def _nvfp4_multiplier(scale: Floats, row_multiplier: Floats) -> Floats:
    return where(scale > 0, at_most(1 / (scale * (1 / row_multiplier)), FP32_MAX), 0)


@inlined
def _rounding_error(x: Floats, scale: Floats, row_multiplier: Floats) -> Floats:
    """In every lane: the squared error of the block x, if it took this scale."""
    size = magnitude(x) * _nvfp4_multiplier(scale, row_multiplier)
    size = where(size < 16, size, 16)
    steps = ints((size - _round(size, _E2M1)) * 256)
    return floats(sum_across(steps * steps)) * (scale * scale)
