"""Rows of activations times FP4 weights, and the layouts of both.

A *strip* is 16 outputs of one expert, stored as consecutive blocks. Each block is decoded once, and stays in
registers while a whole tile of rows passes by.

A block of a row is 16 signed bytes and two FP32 numbers: the worth of one unit of its dot product, and the
correction that takes the weights' offset out. An FP4 element is one byte. A wider one is a 16-bit integer relative
to its block's largest, and such a *wide* block ends with the 16 high bytes.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fp4_moe_kernels.backends.cpu.compiler import inlined, outlined
from fp4_moe_kernels.backends.cpu.dots import BLOCK_BYTES, WEIGHT_OFFSET, decode_block, dot, dot_times_256, store_values
from fp4_moe_kernels.backends.cpu.floats import round_to_integer, size_bits
from fp4_moe_kernels.backends.cpu.vectors import (
    LANES,
    Bytes,
    Floats,
    at_least,
    floats,
    from_bits,
    ints,
    keep_loop_rolled,
    load_floats,
    load_one_float,
    load_uint8,
    max_across,
    multiply_add,
    prefetch,
    store_floats,
    store_one_float,
    sum_across,
    where,
)
from fp4_moe_kernels.formats.codes import FP32_EXPONENT_BITS
from fp4_moe_kernels.formats.spec import Format
from fp4_moe_kernels.formats.window import WIDE_WINDOW

TILE_ROWS = 64
CACHE_LINE = 64  # bytes

# Byte offsets in a block of a row, and its two sizes.
_UNIT = 16
_CORRECTION = 20
_HIGH_BYTES = 24
_NARROW_BYTES = 24
_WIDE_BYTES = 40

_LEAST_SCALE_BITS = WIDE_WINDOW.least_bits
_PREFETCH_BYTES = 4096  # on Zen 3, one token reads 10% faster than with 1,024


class GemmWeights(NamedTuple):
    """One GEMM's weights, as `encode_weights` lays them out.

    codes, scales: uint8 [experts, strips, bytes]. row_scales: FP32 [experts, outputs]. bias: likewise, or empty.
    """

    codes: np.ndarray
    scales: np.ndarray
    row_scales: np.ndarray
    bias: np.ndarray


class GemmRows(NamedTuple):
    """One GEMM's input. blocks: uint8 [rows, `row_bytes`]. scales: FP32 [rows]."""

    blocks: np.ndarray
    scales: np.ndarray


def encode_weights(format: Format, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The `Encoder` of a `Matrix`: it cuts the weights into strips.

    codes, scales: uint8 [experts, outputs, bytes], as in a `Projection`.
    Returns the codes and scales of `GemmWeights`, and each output's unit, FP32 [experts, outputs].
    """
    codes, scales, row_units = WIDE_WINDOW.fit(codes, scales, format)
    return _to_strips(codes.view(torch.int32)).view(torch.uint8), _to_strips(scales), row_units


def _to_strips(matrix: Tensor) -> Tensor:
    """[experts, outputs, n] to [experts, strips, n * 16], so that one vector holds a number of each of 16 outputs."""
    return matrix.unflatten(1, (-1, LANES)).mT.flatten(2)


def row_bytes(width: int, is_wide: bool) -> int:
    """The size of a row of `width` values: an odd number of cache lines, so that rows spread over the cache's sets."""
    size = width // LANES * (_WIDE_BYTES if is_wide else _NARROW_BYTES)
    lines = size // CACHE_LINE + 1
    if lines % 2 == 0:
        lines += 1
    return lines * CACHE_LINE


@outlined
def encode_row(elements: np.ndarray, block_scales: np.ndarray, is_wide: bool, blocks: np.ndarray) -> None:
    """Write one row of `GemmRows.blocks`, from the FP32 elements and block scales that `quantize_row` gave."""
    for block in range(len(elements) // LANES):
        x = load_floats(elements, block * LANES)
        if is_wide:
            start = block * _WIDE_BYTES
            largest = max_across(size_bits(x))
            is_finite = largest < FP32_EXPONENT_BITS
            # The largest value comes to about 2^14 or more, but at most to 127 * 2^8, so that its high byte fits.
            step_exponent = at_least(((largest + (1 << 17)) >> 23) - 14, 2)
            values = ints(round_to_integer(where(is_finite, x * from_bits((254 - step_exponent) << 23), 0)))
            store_values(blocks, start + _HIGH_BYTES, (values + 128) >> 8)
            step = where(is_finite, from_bits(step_exponent << 23), np.nan)
        else:
            start = block * _NARROW_BYTES
            values = ints(x * 2)
            step = floats(0.5)
        unit = step * 0.5 * block_scales[block]  # the decoded weights are doubled
        store_values(blocks, start, values)
        store_one_float(blocks, start + _UNIT, unit)
        store_one_float(blocks, start + _CORRECTION, unit * floats(sum_across(values) * -WEIGHT_OFFSET))


@inlined
def _read_block(codes: np.ndarray, scales: np.ndarray, block: int) -> tuple[tuple[Bytes, ...], Floats]:
    """One block of a strip: its decoded weights, and the scale of each of its 16 outputs."""
    is_mx = len(scales) * BLOCK_BYTES < len(codes) * LANES  # two blocks of MXFP4 share their scales
    scale_index = (block >> int(is_mx)) * LANES
    prefetch(codes, block * BLOCK_BYTES + _PREFETCH_BYTES)
    prefetch(codes, block * BLOCK_BYTES + _PREFETCH_BYTES + CACHE_LINE)
    prefetch(scales, scale_index + _PREFETCH_BYTES // 8)
    scale = from_bits((load_uint8(scales, scale_index) << 20) + _LEAST_SCALE_BITS)
    return decode_block(codes, block * BLOCK_BYTES), scale


@inlined
def _block_product(weights: tuple[Bytes, ...], blocks: np.ndarray, row: int, block: int, is_wide: bool) -> Floats:
    """Decoded weights times one block of one row, still without the weights' scales."""
    start = row * blocks.shape[1] + block * (_WIDE_BYTES if is_wide else _NARROW_BYTES)
    dots = dot(weights, blocks, start)
    if is_wide:
        dots = dots + dot_times_256(weights, blocks, start + _HIGH_BYTES)
    unit = load_one_float(blocks, start + _UNIT)
    return multiply_add(floats(dots), unit, load_one_float(blocks, start + _CORRECTION))


@inlined
def _add_strip(codes: np.ndarray, scales: np.ndarray, blocks: np.ndarray, is_wide: bool, totals: np.ndarray) -> None:
    """Add one strip's products to `totals`, 16 for each row of `blocks`."""
    num_blocks = len(codes) // BLOCK_BYTES
    if len(blocks) == 1:  # the same sums, kept in registers
        total = load_floats(totals, 0)
        for block in range(num_blocks):
            keep_loop_rolled()
            weights, scale = _read_block(codes, scales, block)
            total = multiply_add(_block_product(weights, blocks, 0, block, is_wide), scale, total)
        store_floats(totals, 0, total)
        return
    for block in range(num_blocks):
        weights, scale = _read_block(codes, scales, block)
        for row in range(len(blocks)):
            keep_loop_rolled()  # unrolled, it spills the weights
            product = _block_product(weights, blocks, row, block, is_wide)
            store_floats(totals, row * LANES, multiply_add(product, scale, load_floats(totals, row * LANES)))


@outlined
def multiply_tile(
    weights: GemmWeights, expert: int, strips: range, rows: GemmRows, is_wide: bool, out: np.ndarray, totals: np.ndarray
) -> None:
    """out[:, the strips' outputs] = rows @ the expert's weights + its bias, for up to `TILE_ROWS` rows.

    Every sum runs over the blocks in order, so a row's result does not depend on the rest of the batch.
    totals: scratch memory, FP32 [TILE_ROWS * 16].
    """
    for strip in strips:
        column = strip * LANES
        for row in range(len(out)):
            keep_loop_rolled()
            store_floats(totals, row * LANES, floats(0))
            prefetch(out[row], column)
        codes = weights.codes[expert, strip]
        scales = weights.scales[expert, strip]
        if is_wide:  # a constant in each call, so that each gets a loop of its own
            _add_strip(codes, scales, rows.blocks, True, totals)
        else:
            _add_strip(codes, scales, rows.blocks, False, totals)
        row_scales = load_floats(weights.row_scales[expert], column)
        bias = load_floats(weights.bias[expert], column) if len(weights.bias) else floats(0)
        for row in range(len(out)):
            keep_loop_rolled()
            store_floats(out[row], column, load_floats(totals, row * LANES) * row_scales * rows.scales[row] + bias)
