"""The quantizer in Triton: loading rows, rounding them to the scales that `scaling.py` chooses, and storing them.

The kernels that dispatch, send and requantize rows call these functions too, and differ only in where their rows
come from and go to. `row` is [rows] of indices, `ok` says which of them exist, and CODING is a `RowCoding`.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.formats import codes
from fp4_moe_kernels.formats.layouts import ScaleLayout
from fp4_moe_kernels.formats.rows import Quantized, allocate_quantized
from fp4_moe_kernels.formats.spec import Format, round_up
from fp4_moe_kernels.ops.launch import Buffer, aligned, bind
from fp4_moe_kernels.ops.layouts import store_scales
from fp4_moe_kernels.ops.numerics import NAN_BITS, bits_of, encode, encode_fp4_pairs, narrow, round_to, widen
from fp4_moe_kernels.ops.scaling import scale_rows
from fp4_moe_kernels.target import Features

MAX_WIDTH = 65536  # a row is held whole in one program's registers


class GemmInput(NamedTuple):
    """Rows as a GEMM reads them, with None for a part that their coding lacks.

    data: [rows, width], or half as wide for FP4 codes. block_scales: uint8 [rows, blocks]. row_scales: FP32 [rows].
    """

    data: Buffer
    block_scales: Buffer = None
    row_scales: Buffer = None


class ColumnOrder(Protocol):
    """An order of its own in which a GEMM wants the columns of its input."""

    @property
    def arrange(self) -> Any:
        """A jitted function that puts [rows, K] in this order."""

    def columns(self, width: int) -> Tensor:
        """[width]: which column stands at each place."""


@dataclass(frozen=True)
class RowCoding:
    """How a kernel writes rows.

    With `dtype` uint8 it writes codes and scale bytes. With a float type it writes each element times
    its block scale, which that type holds exactly, for tensor cores that know no block scales.
    """

    format: Format
    dtype: torch.dtype
    width: int  # columns written; those that the input lacks are zero
    features: Features
    order: ColumnOrder | None = None

    def allocate(self, rows: int, device: torch.device) -> GemmInput:
        holds_codes = self.dtype == torch.uint8
        width = self.width // 2 if holds_codes and self.format.element is codes.E2M1 else self.width
        block_scales = row_scales = None
        if holds_codes and self.format.block:
            block_scales = torch.empty(rows, self.width // self.format.block, dtype=torch.uint8, device=device)
        if self.format.row_scale:
            row_scales = torch.empty(rows, dtype=torch.float32, device=device)
        return GemmInput(torch.empty(rows, width, dtype=self.dtype, device=device), block_scales, row_scales)


@dataclass(frozen=True)
class RowBlock:
    """What one program quantizes. run: how many neighbouring values each thread takes: 8 or 32."""

    rows: int
    warps: int
    run: int = 8

    @classmethod
    def for_many_rows(cls, coding: RowCoding) -> "RowBlock":
        """About 32 values to a thread, for the fewest instructions. With whole blocks, no scale is computed twice."""
        padded = triton.next_power_of_2(coding.width)
        rows = max(1, 4096 // padded)
        return cls(rows, warps=min(16, rows * padded // 1024), run=32 if coding.format.block else 8)

    @classmethod
    def for_few_rows(cls, coding: RowCoding) -> "RowBlock":
        """About 8 values to a thread, for the least delay."""
        return cls(rows=1, warps=max(1, min(16, triton.next_power_of_2(coding.width) // 256)))


@triton.jit
def _load_runs(row_at: tl.tensor, ok: tl.tensor, word: tl.tensor, WORDS: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """[rows, runs, RUN] words, each run in one thread: a load gives it four, and `join` keeps its halves together."""
    if RUN == 4:
        return tl.load(row_at + word, mask=ok & (word < WORDS), other=0)
    else:
        first = _load_runs(row_at, ok, word, WORDS, RUN // 2)
        second = _load_runs(row_at, ok, word + RUN // 2, WORDS, RUN // 2)
        return tl.join(first, second).permute(0, 1, 3, 2).reshape(first.shape[0], first.shape[1], RUN)


@triton.jit
def load_rows(
    ptr: tl.tensor, row: tl.tensor, ok: tl.tensor, WIDTH: tl.constexpr, CODING: tl.constexpr, RUN: tl.constexpr = 8
) -> tl.tensor:
    """Rows of a contiguous [rows, WIDTH] matrix, filled up with zeros to a power of two.

    16-bit values are loaded as 32-bit words, so that the compiler sees two neighbours in one register.
    """
    TYPE: tl.constexpr = ptr.dtype.element_ty
    K: tl.constexpr = triton.next_power_of_2(CODING.width)
    if TYPE.primitive_bitwidth == 32 or WIDTH % 8 != 0:
        column = tl.arange(0, K)[None, :]
        return tl.load(ptr + row[:, None].to(tl.int64) * WIDTH + column, mask=ok[:, None] & (column < WIDTH), other=0.0)
    else:
        row_at = ptr.to(tl.pointer_type(tl.int32)) + row.to(tl.int64) * (WIDTH // 2)
        word = RUN // 2 * tl.arange(0, K // RUN)[None, :, None] + tl.arange(0, 4)[None, None, :]
        words = _load_runs(row_at[:, None, None], ok[:, None, None], word, WIDTH // 2, RUN // 2)
        values = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
        return values.reshape(row.shape[0], K).to(TYPE, bitcast=True)


@triton.jit
def store_rows(ptr: tl.tensor, values: tl.tensor, row: tl.tensor, ok: tl.tensor, WIDTH: tl.constexpr) -> None:
    """The first WIDTH columns of `values`, to a contiguous [rows, WIDTH] matrix."""
    column = tl.arange(0, values.shape[1])
    if values.dtype.is_fp8():  # a thread stores the eight values that it loaded, instead of trading them for sixteen
        column = tl.max_contiguous(column, 8)
    column = column[None, :]
    tl.store(ptr + row[:, None].to(tl.int64) * WIDTH + column, values, mask=ok[:, None] & (column < WIDTH))


@triton.jit
def store_values(ptr: tl.tensor, values: tl.tensor, row: tl.tensor, ok: tl.tensor, CODING: tl.constexpr) -> None:
    """FP32 [rows, K], in the type and the column order of a `GemmInput`."""
    data = narrow(values, ptr.dtype.element_ty)
    if CODING.order is not None:
        data = CODING.order.arrange(data)
    store_rows(ptr, data, row, ok, CODING.width)


@triton.jit
def encode_rows(x: tl.tensor, global_scale_ptr: tl.tensor, CODING: tl.constexpr) -> tuple:
    """Whole rows [rows, K] to payload bytes, scale bytes and FP32 row scales."""
    ELEMENT: tl.constexpr = CODING.format.element
    ROWS: tl.constexpr = x.shape[0]
    scaled = scale_rows(x, global_scale_ptr, CODING)
    is_finite = bits_of(scaled.block_scales) != NAN_BITS
    if ELEMENT.bits == 4:
        data = encode_fp4_pairs(scaled.elements, is_finite, ELEMENT, CODING.features.fp4)
    else:
        data = encode(tl.where(is_finite, scaled.elements, 0.0), ELEMENT, CODING.features.fp8)
    scale_bytes = scaled.scale_codes.to(tl.uint8).reshape(ROWS, scaled.scale_codes.shape[1])
    return data.reshape(ROWS, x.shape[1] * ELEMENT.bits // 8), scale_bytes, scaled.row_scales


@triton.jit
def quantize_rows(
    x: tl.tensor, row: tl.tensor, ok: tl.tensor, out: GemmInput, global_scale_ptr: tl.tensor, CODING: tl.constexpr
) -> None:
    """Quantize whole rows [rows, K] into `out`."""
    FORMAT: tl.constexpr = CODING.format
    ELEMENT: tl.constexpr = FORMAT.element
    if ELEMENT is None:
        store_values(out.data, widen(x), row, ok, CODING)
    elif out.block_scales is not None:
        data, block_scales, row_scales = encode_rows(x, global_scale_ptr, CODING)
        store_rows(out.data, data, row, ok, CODING.width * ELEMENT.bits // 8)
        store_rows(out.block_scales, block_scales, row, ok, CODING.width // FORMAT.block)
    else:
        scaled = scale_rows(x, global_scale_ptr, CODING)
        values = scaled.elements
        if not (CODING.features.fp8 and out.data.dtype.element_ty.is_fp8()):  # which rounds as it is stored
            values = round_to(values, ELEMENT, CODING.features.fp8)
        if FORMAT.block:
            values *= scaled.block_scales
        store_values(out.data, values.reshape(x.shape[0], x.shape[1]), row, ok, CODING)
        row_scales = scaled.row_scales
    if out.row_scales is not None:
        tl.store(out.row_scales + row, row_scales, mask=ok)


@dataclass(frozen=True)
class QuantizePlan:
    coding: RowCoding
    layout: ScaleLayout
    width: int  # of the input
    written: int  # columns of the payload
    block: RowBlock


@triton.jit(do_not_specialize=["num_rows", "num_scale_rows"])
def _quantize_kernel(
    x_ptr: tl.tensor,
    out: GemmInput,
    global_scale_ptr: tl.tensor,
    num_rows: tl.tensor,
    num_scale_rows: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """Padding is quantized as zeros like all else, so its scales are written as 0."""
    CODING: tl.constexpr = PLAN.coding
    LAYOUT: tl.constexpr = PLAN.layout
    row = tl.program_id(0) * PLAN.block.rows + tl.arange(0, PLAN.block.rows)
    ok = row < num_rows
    x = load_rows(x_ptr, row, ok, PLAN.width, CODING, PLAN.block.run)
    data, block_scales, row_scales = encode_rows(x, global_scale_ptr, CODING)
    store_rows(out.data, data, row, ok, PLAN.written * CODING.format.element.bits // 8)
    if out.block_scales is not None:
        store_scales(out.block_scales, block_scales, row, row < num_scale_rows, LAYOUT)
    if out.row_scales is not None:
        tl.store(out.row_scales + row, narrow(row_scales, out.row_scales.dtype.element_ty), mask=ok)


def quantize_triton(
    x: Tensor, format: Format, global_scale: Tensor | None, width: int, layout: ScaleLayout, features: Features
) -> Quantized:
    """x: [rows, columns]. `width` is the columns to write: the input's, or more."""
    assert format.element is not None
    if width > MAX_WIDTH:
        raise ValueError(f"The Triton quantizer takes rows up to {MAX_WIDTH} wide, not {width}.")
    num_scale_rows = round_up(len(x), layout.band)
    result = allocate_quantized(format, len(x), width, layout, num_scale_rows, global_scale, x.device)
    if num_scale_rows:
        coding = RowCoding(format, torch.uint8, max(32, width, layout.width * format.block), features)
        block = RowBlock.for_many_rows(coding)
        plan = QuantizePlan(coding, layout, width=x.shape[1], written=width, block=block)
        out = GemmInput(result.data, result.scales, result.row_scales)
        launch = bind(_quantize_kernel, plan, num_warps=block.warps)
        launch(math.ceil(num_scale_rows / block.rows), aligned(x), out, global_scale, len(x), num_scale_rows)
    return result
