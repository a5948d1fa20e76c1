"""Reading messages inside a kernel, and turning them into the first GEMM's input."""

import triton
import triton.language as tl

from fp4_moe_kernels.ops.numerics import decode, decode_e8m0, from_bits, widen
from fp4_moe_kernels.ops.quantize import store_rows, store_values


@triton.jit
def load_field(field_ptr: tl.tensor, exists: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """[rows, WIDTH]: SIZE elements from each of the pointers [rows], and then zeros."""
    column = tl.arange(0, WIDTH)[None, :]
    return tl.load(field_ptr[:, None] + column, mask=exists[:, None] & (column < SIZE), other=0)


@triton.jit
def load_row_scales(message_ptr: tl.tensor, exists: tl.tensor, MESSAGE: tl.constexpr) -> tl.tensor:
    """FP32 [rows], from pointers to messages. The field may start at an odd byte."""
    bits = tl.full(exists.shape, 0, tl.int32)
    for byte in tl.static_range(tl.constexpr(MESSAGE.row_scale_size)):
        value = tl.load(message_ptr + MESSAGE.global_scale_offset + byte, mask=exists, other=0).to(tl.int32)
        bits |= value << 8 * (4 - MESSAGE.row_scale_size + byte)  # a BF16 number is the top half of its FP32 bits
    return from_bits(bits)


@triton.jit
def message_tile(
    message_ptr: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    data_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,
    MESSAGE: tl.constexpr,
    CODING: tl.constexpr,
) -> None:
    """The twin of `quantize_rows` for rows that their sender has quantized.

    message_ptr, row, exists: [rows], each row's message, its number in the output, and whether there is one.
    """
    FORMAT: tl.constexpr = CODING.format
    ELEMENT: tl.constexpr = FORMAT.element
    SCALE: tl.constexpr = FORMAT.scale_type
    ROWS: tl.constexpr = row.shape[0]
    WIDTH: tl.constexpr = triton.next_power_of_2(CODING.width)
    if FORMAT.row_scale == "dynamic":
        tl.store(row_scales_ptr + row, load_row_scales(message_ptr, exists, MESSAGE), mask=exists)
    elif FORMAT.row_scale == "static":
        tl.store(row_scales_ptr + row, tl.div_rn(1.0, tl.load(global_scale_ptr)), mask=exists)
    if ELEMENT is None:
        values_ptr = message_ptr.to(tl.pointer_type(data_ptr.dtype.element_ty))
        values = widen(load_field(values_ptr, exists, MESSAGE.hidden, WIDTH))
        store_values(data_ptr, values, row, exists, CODING)
    else:
        codes = load_field(message_ptr, exists, MESSAGE.payload_size, WIDTH * ELEMENT.bits // 8)
        if FORMAT.block:
            scales = load_field(message_ptr + MESSAGE.scales_offset, exists, MESSAGE.num_scales, WIDTH // FORMAT.block)
        if scales_ptr is not None:
            store_rows(data_ptr, codes, row, exists, CODING.width * ELEMENT.bits // 8)
            store_rows(scales_ptr, scales, row, exists, CODING.width // FORMAT.block)
        else:
            if ELEMENT.bits == 4:
                codes = tl.join(codes & 15, codes >> 4).reshape(ROWS, WIDTH)
            values = decode(codes, ELEMENT)
            if FORMAT.block:
                scale = decode_e8m0(scales) if SCALE is None else decode(scales, SCALE)
                blocks = values.reshape(ROWS, WIDTH // FORMAT.block, FORMAT.block)
                values = (blocks * scale[:, :, None]).reshape(ROWS, WIDTH)
            store_values(data_ptr, values, row, exists, CODING)
