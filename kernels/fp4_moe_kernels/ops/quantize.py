"""The quantizer in Triton: the twin of `formats.rows.quantize_torch`, bit for bit.

`quantize_tile` is the whole recipe. The kernels that dispatch tokens and requantize between the GEMMs
call it too, and differ only in where their rows come from.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.formats import codes, spec
from fp4_moe_kernels.formats.rows import Quantized
from fp4_moe_kernels.formats.spec import Format, round_up
from fp4_moe_kernels.ops.numerics import (
    EXPONENT_BITS,
    bits_of,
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
FP32_NAN_BITS = tl.constexpr(0x7FC00000)
LEAST_NORMAL = tl.constexpr(codes.FP32_LEAST_NORMAL)
FP32_MAX = tl.constexpr(codes.FP32_MAX)
NVFP4_RANGE = tl.constexpr(spec.NVFP4_RANGE)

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
def scale_nvfp4(blocks: tl.tensor, global_ptr: tl.tensor, C: tl.constexpr) -> tuple:
    """Like `scale_mx`, and the row scales as well."""
    SCALE: tl.constexpr = C.format.scale_type
    amax = tl.max(size_bits(blocks), 2, keep_dims=True)
    if C.format.row_scale == "dynamic":
        # One more in the exponent makes Inf and NaN negative, so that they lose.
        largest = tl.max(tl.max(size_bits(blocks) + (1 << 23), 2, keep_dims=True), 1, keep_dims=True)
        largest = from_bits(tl.maximum(largest, 1 << 23) - (1 << 23))
        inverse = widen(narrow(tl.maximum(tl.div_rn(largest, NVFP4_RANGE), LEAST_NORMAL), tl.bfloat16))
        row_scale = tl.where(largest == 0, 1.0, inverse)
        multiplier = tl.div_rn(1.0, row_scale)
    else:
        multiplier = tl.load(global_ptr)
        row_scale = tl.full((blocks.shape[0], 1, 1), 1.0, tl.float32) * tl.div_rn(1.0, multiplier)
    wanted = multiplier * (from_bits(amax) * (1 / C.format.element.largest))
    scale = round_to(wanted, SCALE, C.native)
    step = tl.where(scale == 0, 1.0, scale) * tl.div_rn(1.0, multiplier)
    to_element = tl.where(scale == 0, 0.0, tl.minimum(tl.div_rn(1.0, step), FP32_MAX))
    finite = amax < EXPONENT_BITS
    return (
        blocks * to_element,
        from_bits(tl.where(finite, bits_of(scale), FP32_NAN_BITS)),
        tl.where(finite, encode(wanted, SCALE, C.native), E4M3_NAN),
        row_scale.reshape(blocks.shape[0]),
    )


@triton.jit
def scale_mx(blocks: tl.tensor, F: tl.constexpr) -> tuple:
    """Unrounded elements, and each block's scale as a value and as a code."""
    amax = tl.max(size_bits(blocks), 2, keep_dims=True)
    exponent = tl.maximum(((amax + F.exponent_carry) >> 23) - F.element.max_exponent, 0)
    finite = amax < EXPONENT_BITS
    return (
        blocks * from_bits((254 - exponent) << 23),
        from_bits(tl.where(finite, tl.maximum(exponent << 23, 1 << 22), FP32_NAN_BITS)),
        tl.where(finite, exponent, E8M0_NAN),
    )


@triton.jit
def scale_fp8(x: tl.tensor, F: tl.constexpr) -> tuple:
    """Unrounded elements [R, K] and the row scales."""
    amax = tl.max(size_bits(x), 1)
    scale = tl.maximum(tl.div_rn(from_bits(amax), F.element.largest), LEAST_NORMAL)
    return divide_rows(x, scale), from_bits(tl.where(amax < EXPONENT_BITS, bits_of(scale), FP32_NAN_BITS))


@triton.jit
def store_rows(ptr: tl.tensor, values: tl.tensor, row: tl.tensor, ok: tl.tensor, WIDTH: tl.constexpr) -> None:
    column = tl.arange(0, values.shape[1])[None, :]
    tl.store(ptr + row[:, None].to(tl.int64) * WIDTH + column, values, ok[:, None] & (column < WIDTH))


@triton.jit
def quantize_tile(
    x: tl.tensor, row: tl.tensor, ok: tl.tensor, data_ptr: tl.tensor, scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor, global_ptr: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """Quantize FP32 [R, K], whole rows filled up with zeros, and store those that are `ok` at `row`."""
    F: tl.constexpr = C.format
    ELEMENT: tl.constexpr = F.element
    R: tl.constexpr = x.shape[0]
    K: tl.constexpr = x.shape[1]
    TYPE: tl.constexpr = data_ptr.dtype.element_ty
    if F.block:
        x = x.reshape(R, K // F.block, F.block)
    if F.scale == "e4m3":
        x, scale, scale_code, row_scale = scale_nvfp4(x, global_ptr, C)
    elif F.scale == "e8m0":
        x, scale, scale_code = scale_mx(x, F)
    elif F.name == "fp8":
        x, row_scale = scale_fp8(x, F)
    if row_scales_ptr is not None:
        tl.store(row_scales_ptr + row, narrow(row_scale, row_scales_ptr.dtype.element_ty), ok)

    if tl.uint8 == TYPE:
        if F.block:
            store_rows(scales_ptr, scale_code.to(tl.uint8).reshape(R, K // F.block), row, ok, C.width // F.block)
            x = tl.where(scale == scale, x, 0.0).reshape(R, K)
        else:
            x = tl.where((row_scale == row_scale)[:, None], x, 0.0)
        data = encode(x, ELEMENT, C.native)
        if ELEMENT.bits == 4:
            low, high = data.reshape(R, K // 2, 2).split()
            data = low | high << 4
        store_rows(data_ptr, data, row, ok, C.width * ELEMENT.bits // 8)
    else:
        if F.block:
            x = (round_to(x, ELEMENT, C.native) * scale).reshape(R, K)
        elif F.name == "fp8" and not TYPE.is_fp8():
            x = round_to(x, ELEMENT, C.native)
        data = narrow(x, TYPE)
        if C.run:
            data = data.reshape(R, K // 128, 4, 32 // C.run, C.run).permute(0, 1, 3, 2, 4).reshape(R, K)
        store_rows(data_ptr, data, row, ok, C.width)


@triton.jit
def load_rows(ptr: tl.tensor, row: tl.tensor, ok: tl.tensor, WIDTH: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Rows of a contiguous [rows, WIDTH] matrix, as `quantize_tile` takes them."""
    column = tl.arange(0, triton.next_power_of_2(C.width))[None, :]
    return widen(tl.load(ptr + row[:, None].to(tl.int64) * WIDTH + column, ok[:, None] & (column < WIDTH), 0.0))


@triton.jit(do_not_specialize=["num_rows"])
def _quantize_kernel(
    x_ptr: tl.tensor, data_ptr: tl.tensor, scales_ptr: tl.tensor, row_scales_ptr: tl.tensor,
    global_ptr: tl.tensor, num_rows: tl.tensor, WIDTH: tl.constexpr, R: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * R + tl.arange(0, R)
    ok = row < num_rows
    x = load_rows(x_ptr, row, ok, WIDTH, C)
    quantize_tile(x, row, ok, data_ptr, scales_ptr, row_scales_ptr, global_ptr, C)


def bulk_shape(width: int) -> tuple[int, int]:
    """Rows and warps to a program when rows are many: about 32 values to a thread."""
    padded = triton.next_power_of_2(width)
    rows = max(1, 4096 // padded)
    return rows, min(16, rows * padded // 1024)


def quantize_triton(x: Tensor, format: Format, global_scale: Tensor | None, native: bool) -> Quantized:
    num_rows, width = x.shape
    if width > MAX_WIDTH:
        raise ValueError(f"The Triton quantizer takes rows up to {MAX_WIDTH} wide, not {width}.")
    coding = RowCoding(format, torch.uint8, round_up(width, format.block or 1), native=native)
    data, scales, row_scales = coding.allocate(num_rows, x.device)
    if format.scale == "e4m3":
        row_scales = x.new_empty(num_rows, dtype=torch.bfloat16) if global_scale is None else None
    rows, warps = bulk_shape(coding.width)
    if num_rows:
        _quantize_kernel[(triton.cdiv(num_rows, rows),)](
            x.contiguous(), data, scales, row_scales, global_scale, num_rows, width, rows, coding,
            num_warps=warps,
        )  # fmt: skip
    return Quantized(format, data, scales, row_scales, global_scale)
