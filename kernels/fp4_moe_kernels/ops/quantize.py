"""The quantizer in Triton: the twin of `formats.rows.quantize_torch`, bit for bit.

`scale_tile` is the whole recipe. The kernels that dispatch, send and requantize rows call it too, and differ
only in where their rows come from and go to.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.formats import codes
from fp4_moe_kernels.formats.layouts import ScaleLayout
from fp4_moe_kernels.formats.rows import Quantized, allocate_quantized
from fp4_moe_kernels.formats.spec import Format, round_up
from fp4_moe_kernels.ops.launch import aligned, bind
from fp4_moe_kernels.ops.layouts import store_scales
from fp4_moe_kernels.ops.numerics import (
    EXPONENT_BITS,
    NAN_BITS,
    bits_of,
    decode_e8m0,
    divide_rows,
    encode,
    from_bits,
    narrow,
    round_to,
    widen,
)

MAX_WIDTH = 65536  # a row is held whole in one program's registers

E4M3_NAN = tl.constexpr(codes.E4M3_NAN)
E8M0_NAN = tl.constexpr(codes.E8M0_NAN)
LEAST_NORMAL = tl.constexpr(codes.FP32_LEAST_NORMAL)
FP32_MAX = tl.constexpr(codes.FP32_MAX)

# A GEMM's input: (data, block scales, FP32 row scales), with None for a part that it lacks.
Operand = tuple[Tensor, Tensor | None, Tensor | None]


@dataclass(frozen=True)
class RowCoding:
    """How a kernel writes rows.

    With `dtype` uint8 it writes codes and scale bytes. With a float type it writes each element times
    its block scale, which that type holds exactly, for tensor cores that know no block scales.
    """

    format: Format
    dtype: torch.dtype
    width: int  # columns written; those that the input lacks are zero
    run: int = 0  # if set, columns go in the Hopper GEMM's order, this many to a register
    native: bool = False

    def allocate(self, rows: int, device: torch.device) -> Operand:
        format, packed = self.format, self.dtype == torch.uint8
        width = self.width // 2 if packed and format.element is codes.E2M1 else self.width
        scales = row_scales = None
        if packed and format.block:
            scales = torch.empty(rows, self.width // format.block, dtype=torch.uint8, device=device)
        if format.row_scale:
            row_scales = torch.empty(rows, dtype=torch.float32, device=device)
        return torch.empty(rows, width, dtype=self.dtype, device=device), scales, row_scales


@triton.jit
def size_bits(x: tl.tensor) -> tl.tensor:
    """Magnitudes as integers. They sort as the floats do, with Inf and NaN on top."""
    return bits_of(x) & 0x7FFFFFFF


# Block and row values keep all three axes, [R, blocks, 1] and [R, 1, 1]. With fewer, Triton gives them a
# layout of their own, and computes each block's division eight times over.


@triton.jit
def element_multiplier(scale: tl.tensor, multiplier: tl.tensor) -> tl.tensor:
    step = tl.where(scale == 0, 1.0, scale) * tl.div_rn(1.0, multiplier)
    return tl.where(scale == 0, 0.0, tl.minimum(tl.div_rn(1.0, step), FP32_MAX))


@triton.jit
def rounding_error(blocks: tl.tensor, wanted: tl.tensor, multiplier: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The twin of `formats.rows._rounding_error`."""
    SCALE: tl.constexpr = C.format.scale_type
    ELEMENT: tl.constexpr = C.format.element
    scale = round_to(wanted, SCALE, C.native)
    size = tl.minimum(tl.abs(blocks) * element_multiplier(scale, multiplier), 16.0)
    steps = ((size - round_to(size, ELEMENT, C.native)) * 256.0).to(tl.int32)
    return tl.sum(steps * steps, 2, keep_dims=True).to(tl.float32) * (scale * scale)


@triton.jit
def scale_nvfp4(blocks: tl.tensor, global_ptr: tl.tensor, C: tl.constexpr) -> tuple:
    """Like `scale_mx`, and the row scales as well."""
    SCALE: tl.constexpr = C.format.scale_type
    amax = tl.max(size_bits(blocks), 2, keep_dims=True)
    if C.format.row_scale == "dynamic":
        # One more in the exponent makes Inf and NaN negative, so that they lose.
        largest = tl.max(tl.max(size_bits(blocks) + (1 << 23), 2, keep_dims=True), 1, keep_dims=True)
        largest = from_bits(tl.maximum(largest, 1 << 23) - (1 << 23))
        inverse = widen(narrow(tl.maximum(tl.div_rn(largest, C.format.row_range), LEAST_NORMAL), tl.bfloat16))
        row_scale = tl.where(largest == 0, 1.0, inverse)
        multiplier = tl.div_rn(1.0, row_scale)
    else:
        multiplier = tl.load(global_ptr)
        row_scale = tl.full((blocks.shape[0], 1, 1), 1.0, tl.float32) * tl.div_rn(1.0, multiplier)
    wanted = multiplier * (from_bits(amax) * (1 / C.format.element.largest))
    TRIALS: tl.constexpr = len(C.format.trials)
    if TRIALS > 0:
        least = rounding_error(blocks, wanted, multiplier, C)
        for i in tl.static_range(TRIALS):
            trial = multiplier * (from_bits(amax) * (1 / C.format.trials[i]))
            error = rounding_error(blocks, trial, multiplier, C)
            wanted, least = tl.where(error < least, trial, wanted), tl.minimum(error, least)
    scale = round_to(wanted, SCALE, C.native)
    finite = amax < EXPONENT_BITS
    return (
        blocks * element_multiplier(scale, multiplier),
        from_bits(tl.where(finite, bits_of(scale), NAN_BITS)),
        tl.where(finite, encode(wanted, SCALE, C.native), E4M3_NAN),
        row_scale.reshape(blocks.shape[0]),
    )


@triton.jit
def scale_mx(blocks: tl.tensor, F: tl.constexpr) -> tuple:
    """Unrounded elements, and each block's scale as a value and as a code."""
    amax = tl.max(size_bits(blocks), 2, keep_dims=True)
    exponent = tl.maximum(((amax + F.exponent_carry) >> 23) - F.element.max_exponent, 0)
    code = tl.where(amax < EXPONENT_BITS, exponent, E8M0_NAN)
    return blocks * from_bits((254 - exponent) << 23), decode_e8m0(code), code


@triton.jit
def scale_fp8(x: tl.tensor, F: tl.constexpr) -> tuple:
    """Unrounded elements [R, K] and the row scales."""
    amax = tl.max(size_bits(x), 1)
    scale = tl.maximum(tl.div_rn(from_bits(amax), F.element.largest), LEAST_NORMAL)
    return divide_rows(x, scale), from_bits(tl.where(amax < EXPONENT_BITS, bits_of(scale), NAN_BITS))


@triton.jit
def store_rows(ptr: tl.tensor, values: tl.tensor, row: tl.tensor, ok: tl.tensor, WIDTH: tl.constexpr) -> None:
    column = tl.arange(0, values.shape[1])[None, :]
    tl.store(ptr + row[:, None].to(tl.int64) * WIDTH + column, values, ok[:, None] & (column < WIDTH))


@triton.jit
def scale_tile(x: tl.tensor, global_ptr: tl.tensor, C: tl.constexpr) -> tuple:
    """FP32 [R, K] to unrounded elements [R, blocks, block], block scales as values and as codes, and row scales.

    Under `fp8` the row is the one block. A part that the format lacks is a placeholder.
    """
    F: tl.constexpr = C.format
    R: tl.constexpr = x.shape[0]
    if F.scale == "e4m3":
        x, scale, code, row_scale = scale_nvfp4(x.reshape(R, x.shape[1] // F.block, F.block), global_ptr, C)
    elif F.scale == "e8m0":
        x, scale, code = scale_mx(x.reshape(R, x.shape[1] // F.block, F.block), F)
        row_scale = tl.full((R,), 1.0, tl.float32)
    else:
        x, row_scale = scale_fp8(x, F)
        scale, code = row_scale[:, None], tl.full((R, 1), 0, tl.int32)
    return x, scale, code, row_scale


@triton.jit
def code_tile(x: tl.tensor, global_ptr: tl.tensor, C: tl.constexpr) -> tuple:
    """Whole FP32 rows [R, K], filled up with zeros, to payload bytes, scale bytes and FP32 row scales."""
    ELEMENT: tl.constexpr = C.format.element
    R: tl.constexpr = x.shape[0]
    K: tl.constexpr = x.shape[1]
    x, scale, code, row_scale = scale_tile(x, global_ptr, C)
    data = encode(tl.where(scale == scale, x, 0.0).reshape(R, K), ELEMENT, C.native)
    if ELEMENT.bits == 4:
        low, high = data.reshape(R, K // 2, 2).split()
        data = low | high << 4
    return data, code.to(tl.uint8).reshape(R, code.shape[1]), row_scale


@triton.jit
def store_values(ptr: tl.tensor, values: tl.tensor, row: tl.tensor, ok: tl.tensor, C: tl.constexpr) -> None:
    R: tl.constexpr = values.shape[0]
    K: tl.constexpr = values.shape[1]
    data = narrow(values, ptr.dtype.element_ty)
    if C.run:
        data = data.reshape(R, K // 128, 4, 32 // C.run, C.run).permute(0, 1, 3, 2, 4).reshape(R, K)
    store_rows(ptr, data, row, ok, C.width)


@triton.jit
def quantize_tile(
    x: tl.tensor, row: tl.tensor, ok: tl.tensor, data_ptr: tl.tensor, scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor, global_ptr: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """Quantize whole FP32 rows [R, K] into a GEMM's `Operand`, storing those that are `ok` at `row`."""
    F: tl.constexpr = C.format
    ELEMENT: tl.constexpr = F.element
    if scales_ptr is not None:
        data, scales, row_scale = code_tile(x, global_ptr, C)
        store_rows(data_ptr, data, row, ok, C.width * ELEMENT.bits // 8)
        store_rows(scales_ptr, scales, row, ok, C.width // F.block)
    else:
        if ELEMENT is not None:
            scaled, scale, _, row_scale = scale_tile(x, global_ptr, C)
            if F.block:
                x = (round_to(scaled, ELEMENT, C.native) * scale).reshape(x.shape[0], x.shape[1])
            else:  # an FP8 operand is rounded as it is stored
                x = scaled if data_ptr.dtype.element_ty.is_fp8() else round_to(scaled, ELEMENT, C.native)
        store_values(data_ptr, x, row, ok, C)
    if row_scales_ptr is not None:
        tl.store(row_scales_ptr + row, row_scale, ok)


@triton.jit
def load_rows(ptr: tl.tensor, row: tl.tensor, ok: tl.tensor, WIDTH: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Rows of a contiguous [rows, WIDTH] matrix, as `quantize_tile` takes them."""
    column = tl.arange(0, triton.next_power_of_2(C.width))[None, :]
    return widen(tl.load(ptr + row[:, None].to(tl.int64) * WIDTH + column, ok[:, None] & (column < WIDTH), 0.0))


@dataclass(frozen=True)
class QuantizePlan:
    coding: RowCoding
    layout: ScaleLayout
    width: int  # of the input
    written: int  # columns of the payload
    rows: int  # to a program


@triton.jit(do_not_specialize=["num_rows", "scale_rows"])
def _quantize_kernel(
    x_ptr: tl.tensor, data_ptr: tl.tensor, scales_ptr: tl.tensor, row_scales_ptr: tl.tensor,
    global_ptr: tl.tensor, num_rows: tl.tensor, scale_rows: tl.tensor, P: tl.constexpr,
) -> None:  # fmt: skip
    """Padding is quantized as zeros like all else, so its scales are written as 0."""
    C: tl.constexpr = P.coding
    L: tl.constexpr = P.layout
    row = tl.program_id(0) * P.rows + tl.arange(0, P.rows)
    ok = row < num_rows
    data, scales, row_scale = code_tile(load_rows(x_ptr, row, ok, P.width, C), global_ptr, C)
    store_rows(data_ptr, data, row, ok, P.written * C.format.element.bits // 8)
    if scales_ptr is not None:
        store_scales(scales_ptr, scales, row, row < scale_rows, L)
    if row_scales_ptr is not None:
        tl.store(row_scales_ptr + row, narrow(row_scale, row_scales_ptr.dtype.element_ty), ok)


def bulk_shape(width: int) -> tuple[int, int]:
    """Rows and warps to a program when rows are many: about 32 values to a thread."""
    padded = triton.next_power_of_2(width)
    rows = max(1, 4096 // padded)
    return rows, min(16, rows * padded // 1024)


def quantize_triton(
    x: Tensor, format: Format, global_scale: Tensor | None, width: int, layout: ScaleLayout, native: bool
) -> Quantized:
    """`width` is the columns to write: the input's, or more."""
    assert format.element is not None
    if width > MAX_WIDTH:
        raise ValueError(f"The Triton quantizer takes rows up to {MAX_WIDTH} wide, not {width}.")
    out = allocate_quantized(format, len(x), width, layout, round_up(len(x), layout.band), global_scale, x.device)
    coding = RowCoding(format, torch.uint8, max(width, layout.width * format.block), native=native)
    rows, warps = bulk_shape(coding.width)
    if scale_rows := round_up(len(x), layout.band):
        launch = bind(_quantize_kernel, QuantizePlan(coding, layout, x.shape[1], width, rows), False, num_warps=warps)
        launch(
            -(scale_rows // -rows), aligned(x), out.data, out.scales, out.row_scales, global_scale, len(x), scale_rows
        )
    return out
