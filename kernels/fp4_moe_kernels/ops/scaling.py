"""Choosing the scales of rows: the twin of `formats.rows.quantize_torch` up to its last rounding, bit for bit.

CODING is a `RowCoding`. Values of a block or of a row keep all three axes, as [rows, blocks, 1] and [rows, 1, 1].
With fewer, Triton gives them a layout of their own, and computes each block's division eight times over.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_moe_kernels.formats import codes
from fp4_moe_kernels.ops.numerics import (
    EXPONENT_BITS,
    NAN_BITS,
    bits_of,
    decode_e8m0,
    divide_by_constant,
    divide_rows,
    encode,
    from_bits,
    largest_size,
    narrow,
    reciprocal,
    round_to,
    widen,
)

E4M3_NAN = tl.constexpr(codes.E4M3_NAN)
E8M0_NAN = tl.constexpr(codes.E8M0_NAN)
LEAST_NORMAL = tl.constexpr(codes.FP32_LEAST_NORMAL)
FP32_MAX = tl.constexpr(codes.FP32_MAX)


class Scaled(NamedTuple):
    """Rows, divided by their scales. Under `fp8`, all blocks of a row share one scale, [rows, 1, 1].

    elements: FP32 [rows, blocks, block], not yet rounded.
    block_scales: FP32 [rows, blocks, 1], NaN for a block that is not finite. scale_codes: the same, as codes.
    row_scales: FP32 [rows].
    """

    elements: tl.tensor
    block_scales: tl.tensor
    scale_codes: tl.tensor
    row_scales: tl.tensor


@triton.jit
def _is_finite(size: tl.tensor) -> tl.tensor:
    return bits_of(size) < EXPONENT_BITS


@triton.jit
def _largest_of_row(blocks: tl.tensor, CODING: tl.constexpr, FINITE_ONLY: tl.constexpr) -> tl.tensor:
    by_block = largest_size(blocks, FINITE_ONLY, CODING.features.packed_max)
    return from_bits(tl.max(bits_of(by_block), 1, keep_dims=True))


@triton.jit
def _element_multiplier(scale: tl.tensor, unit: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """1 / (scale * unit), held at the largest FP32 number; or 0 for a scale of 0."""
    step = scale * unit
    boost = tl.where(step < 1.0, 4.0, 1.0)  # every step that has a finite reciprocal is then a normal number
    multiplier = reciprocal(tl.maximum(step * boost, LEAST_NORMAL), CODING.features.ptx) * boost
    return tl.where(scale == 0, 0.0, tl.minimum(multiplier, FP32_MAX))


@triton.jit
def _rounding_error(blocks: tl.tensor, wanted: tl.tensor, unit: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """The twin of `formats.rows._rounding_error`."""
    SCALE: tl.constexpr = CODING.format.scale_type
    ELEMENT: tl.constexpr = CODING.format.element
    scale = round_to(wanted, SCALE, CODING.features.fp8)
    size = tl.minimum(tl.abs(widen(blocks)) * _element_multiplier(scale, unit, CODING), 16.0)
    steps = ((size - round_to(size, ELEMENT, CODING.features.fp8)) * 256.0).to(tl.int32)
    return tl.sum(steps * steps, 2, keep_dims=True).to(tl.float32) * (scale * scale)


@triton.jit
def _nvfp4_row_scale(blocks: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """[rows, 1, 1], from each row's largest finite value."""
    largest = _largest_of_row(blocks, CODING, FINITE_ONLY=True)
    scale = tl.maximum(divide_by_constant(largest, CODING.format.row_range, CODING.features.ptx), LEAST_NORMAL)
    return tl.where(largest == 0, 1.0, widen(narrow(scale, tl.bfloat16)))


@triton.jit
def _scale_nvfp4(blocks: tl.tensor, global_scale_ptr: tl.tensor, CODING: tl.constexpr) -> Scaled:
    """`multiplier` is the global scale G, and `unit` is its reciprocal: the size of a block scale of 1."""
    FORMAT: tl.constexpr = CODING.format
    SCALE: tl.constexpr = FORMAT.scale_type
    TRIALS: tl.constexpr = len(FORMAT.trials)
    amax = largest_size(blocks, FINITE_ONLY=False, HAS_PACKED_MAX=CODING.features.packed_max)
    if FORMAT.row_scale == "dynamic":
        row_scale = _nvfp4_row_scale(blocks, CODING)
        multiplier = reciprocal(row_scale, CODING.features.ptx)
        unit = reciprocal(multiplier, CODING.features.ptx)
    else:
        multiplier = tl.load(global_scale_ptr)
        unit = tl.div_rn(1.0, multiplier)
        row_scale = tl.full((blocks.shape[0], 1, 1), 1.0, tl.float32) * unit
    wanted = multiplier * (amax * (1 / FORMAT.element.largest))
    if TRIALS > 0:
        least = _rounding_error(blocks, wanted, unit, CODING)
        for i in tl.static_range(TRIALS):
            trial = multiplier * (amax * (1 / FORMAT.trials[i]))
            error = _rounding_error(blocks, trial, unit, CODING)
            wanted = tl.where(error < least, trial, wanted)
            least = tl.minimum(error, least)
    scale = round_to(wanted, SCALE, CODING.features.fp8)
    return Scaled(
        elements=widen(blocks) * _element_multiplier(scale, unit, CODING),
        block_scales=from_bits(tl.where(_is_finite(amax), bits_of(scale), NAN_BITS)),
        scale_codes=tl.where(_is_finite(amax), encode(wanted, SCALE, CODING.features.fp8), E4M3_NAN),
        row_scales=row_scale.reshape(blocks.shape[0]),
    )


@triton.jit
def _scale_mx(blocks: tl.tensor, CODING: tl.constexpr) -> Scaled:
    FORMAT: tl.constexpr = CODING.format
    amax = largest_size(blocks, FINITE_ONLY=False, HAS_PACKED_MAX=CODING.features.packed_max)
    exponent = tl.maximum(((bits_of(amax) + FORMAT.exponent_carry) >> 23) - FORMAT.element.max_exponent, 0)
    code = tl.where(_is_finite(amax), exponent, E8M0_NAN)
    return Scaled(
        elements=widen(blocks) * from_bits((254 - exponent) << 23),
        block_scales=decode_e8m0(code),
        scale_codes=code,
        row_scales=tl.full((blocks.shape[0],), 1.0, tl.float32),
    )


@triton.jit
def _scale_fp8(blocks: tl.tensor, CODING: tl.constexpr) -> Scaled:
    amax = _largest_of_row(blocks, CODING, FINITE_ONLY=False)
    scale = tl.maximum(divide_by_constant(amax, CODING.format.element.largest, CODING.features.ptx), LEAST_NORMAL)
    scale_or_nan = from_bits(tl.where(_is_finite(amax), bits_of(scale), NAN_BITS))
    return Scaled(
        elements=divide_rows(blocks, scale),
        block_scales=scale_or_nan,
        scale_codes=tl.full(scale.shape, 0, tl.int32),
        row_scales=scale_or_nan.reshape(blocks.shape[0]),
    )


@triton.jit
def scale_rows(x: tl.tensor, global_scale_ptr: tl.tensor, CODING: tl.constexpr) -> Scaled:
    """x: whole rows [rows, K] of any float type, filled up with zeros."""
    BLOCK: tl.constexpr = CODING.format.block if CODING.format.block else 8  # what one load gives a thread
    blocks = x.reshape(x.shape[0], x.shape[1] // BLOCK, BLOCK)
    if CODING.format.scale == "e4m3":
        return _scale_nvfp4(blocks, global_scale_ptr, CODING)
    elif CODING.format.scale == "e8m0":
        return _scale_mx(blocks, CODING)
    else:
        return _scale_fp8(blocks, CODING)
