"""Reading messages: into a GEMM's operand, or into separate payload, scales and row scales."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.formats.layouts import ScaleLayout
from fp4_moe_kernels.formats.message import TokenFormat
from fp4_moe_kernels.formats.rows import Quantized
from fp4_moe_kernels.ops.launch import aligned, bind
from fp4_moe_kernels.ops.layouts import store_scales
from fp4_moe_kernels.ops.numerics import decode, decode_e8m0, from_bits, narrow, widen
from fp4_moe_kernels.ops.quantize import store_rows, store_values


@triton.jit
def load_field(at: tl.tensor, ok: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """[R, WIDTH] from the pointers `at` [R], with zeros past SIZE."""
    column = tl.arange(0, WIDTH)[None, :]
    return tl.load(at[:, None] + column, ok[:, None] & (column < SIZE), 0)


@triton.jit
def load_row_scales(at: tl.tensor, ok: tl.tensor, M: tl.constexpr) -> tl.tensor:
    """FP32 [R]. The field may start at an odd byte, and a BF16 number is the top half of its FP32 bits."""
    bits = tl.full(ok.shape, 0, tl.int32)
    for i in tl.static_range(tl.constexpr(M.row_scale_size)):
        bits |= tl.load(at + M.global_scale_offset + i, ok, 0).to(tl.int32) << 8 * (4 - M.row_scale_size + i)
    return from_bits(bits)


@triton.jit
def message_tile(
    at: tl.tensor, row: tl.tensor, ok: tl.tensor, data_ptr: tl.tensor, scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor, global_ptr: tl.tensor, M: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """The twin of `quantize_tile` for rows that their sender has quantized. `at` [R] points to the messages."""
    F: tl.constexpr = C.format
    ELEMENT: tl.constexpr = F.element
    SCALE: tl.constexpr = F.scale_type
    R: tl.constexpr = row.shape[0]
    K: tl.constexpr = triton.next_power_of_2(C.width)
    if F.row_scale == "dynamic":
        tl.store(row_scales_ptr + row, load_row_scales(at, ok, M), ok)
    elif F.row_scale == "static":
        tl.store(row_scales_ptr + row, tl.div_rn(1.0, tl.load(global_ptr)), ok)
    if ELEMENT is None:
        values = widen(load_field(at.to(tl.pointer_type(data_ptr.dtype.element_ty)), ok, M.hidden, K))
        store_values(data_ptr, values, row, ok, C)
    else:
        codes = load_field(at, ok, M.payload_size, K * ELEMENT.bits // 8)
        if F.block:
            scales = load_field(at + M.scales_offset, ok, M.num_scales, K // F.block)
        if scales_ptr is not None:
            store_rows(data_ptr, codes, row, ok, C.width * ELEMENT.bits // 8)
            store_rows(scales_ptr, scales, row, ok, C.width // F.block)
        else:
            if ELEMENT.bits == 4:
                codes = tl.join(codes & 15, codes >> 4).reshape(R, K)
            values = decode(codes, ELEMENT)
            if F.block:
                scale = decode_e8m0(scales) if SCALE is None else decode(scales, SCALE)
                values = (values.reshape(R, K // F.block, F.block) * scale[:, :, None]).reshape(R, K)
            store_values(data_ptr, values, row, ok, C)


@dataclass(frozen=True)
class UnpackPlan:
    message: TokenFormat
    layout: ScaleLayout
    slot_size: int


@triton.jit(do_not_specialize=["rows"])
def _unpack_kernel(
    messages_ptr: tl.tensor, data_ptr: tl.tensor, scales_ptr: tl.tensor, row_scales_ptr: tl.tensor,
    places_ptr: tl.tensor, rows: tl.tensor, P: tl.constexpr,
) -> None:  # fmt: skip
    """One program to a row. `places` is as `unpack_triton` takes it."""
    M: tl.constexpr = P.message
    L: tl.constexpr = P.layout
    row = tl.program_id(0) + tl.arange(0, 1)
    source, scale_row, is_last = row, row, tl.program_id(0) == rows - 1
    if places_ptr is not None:
        source, scale_row = tl.load(places_ptr + 3 * row), tl.load(places_ptr + 3 * row + 1)
        is_last = tl.load(places_ptr + 3 * tl.program_id(0) + 2) != 0
    at, ok = messages_ptr + source.to(tl.int64) * P.slot_size, source >= 0
    payload = load_field(at, ok, M.payload_size, triton.next_power_of_2(M.payload_size))
    store_rows(data_ptr.to(tl.pointer_type(tl.uint8)), payload, row, ok, M.payload_size)
    if row_scales_ptr is not None:
        tl.store(row_scales_ptr + row, narrow(load_row_scales(at, ok, M), row_scales_ptr.dtype.element_ty), ok)
    if scales_ptr is not None:
        scales = load_field(at + M.scales_offset, ok, M.num_scales, triton.next_power_of_2(L.width))
        store_scales(scales_ptr, scales, scale_row, ok, L)
        if L.band > 1 and is_last:  # the rest of the group's last band is padding
            for spare in range(1, L.band - tl.sum(scale_row) % L.band):
                store_scales(scales_ptr, scales * 0, scale_row + spare, ok, L)


def unpack_triton(format: TokenFormat, messages: Tensor, out: Quantized, places: Tensor | None) -> None:
    """Fill `out` from messages [n, at least msg_size].

    places: int32 [rows, 3], each row's message (-1 for none), its row in the scale layout, and whether it
    ends its group. Without it, row i comes from message i and all are one group.
    """
    if rows := len(out.data):
        plan = UnpackPlan(format, format.layout, messages.shape[1])
        warps = max(1, min(8, triton.next_power_of_2(format.payload_size) // 1024))
        launch = bind(_unpack_kernel, plan, num_warps=warps)
        launch(rows, aligned(messages), out.data, out.scales, out.row_scales, places, rows)
