"""Unpacking messages into separate payload, block scales and row scales."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.formats.layouts import ScaleLayout
from fp4_moe_kernels.formats.message import TokenFormat, unpack_torch
from fp4_moe_kernels.formats.rows import Quantized, allocate_quantized
from fp4_moe_kernels.ops.launch import aligned, bind
from fp4_moe_kernels.ops.layouts import store_scales
from fp4_moe_kernels.ops.numerics import narrow
from fp4_moe_kernels.ops.quantize import store_rows
from fp4_moe_kernels.ops.receive import load_field, load_row_scales
from fp4_moe_kernels.target import launching_on


@dataclass(frozen=True)
class RowMap:
    """Where each unpacked row comes from, and where its scales go. Each field is int32 [rows].

    sources: the row's message, or -1 to leave the row alone.
    scale_rows: its row in the scale layout.
    ends_group: 1 for the last row of a group, behind which the layout's band is filled with zeros.
    """

    sources: Tensor
    scale_rows: Tensor
    ends_group: Tensor


@dataclass(frozen=True)
class UnpackPlan:
    message: TokenFormat
    layout: ScaleLayout
    stride: int  # bytes from one message to the next


@triton.jit(do_not_specialize=["num_rows"])
def _unpack_kernel(
    messages_ptr: tl.tensor,
    data_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    scale_rows_ptr: tl.tensor,
    ends_group_ptr: tl.tensor,
    num_rows: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """One program to a row."""
    MESSAGE: tl.constexpr = PLAN.message
    LAYOUT: tl.constexpr = PLAN.layout
    row = tl.program_id(0) + tl.arange(0, 1)
    if sources_ptr is None:
        source = row
        scale_row = row
        ends_group = tl.program_id(0) == num_rows - 1
    else:
        source = tl.load(sources_ptr + row)
        scale_row = tl.load(scale_rows_ptr + row)
        ends_group = tl.load(ends_group_ptr + tl.program_id(0)) != 0
    message_ptr = messages_ptr + source.to(tl.int64) * PLAN.stride
    exists = source >= 0

    payload = load_field(message_ptr, exists, MESSAGE.payload_size, triton.next_power_of_2(MESSAGE.payload_size))
    store_rows(data_ptr.to(tl.pointer_type(tl.uint8)), payload, row, exists, MESSAGE.payload_size)
    if row_scales_ptr is not None:
        row_scale = load_row_scales(message_ptr, exists, MESSAGE)
        tl.store(row_scales_ptr + row, narrow(row_scale, row_scales_ptr.dtype.element_ty), mask=exists)
    if scales_ptr is not None:
        WIDTH: tl.constexpr = triton.next_power_of_2(LAYOUT.width)
        scales = load_field(message_ptr + MESSAGE.scales_offset, exists, MESSAGE.num_scales, WIDTH)
        store_scales(scales_ptr, scales, scale_row, exists, LAYOUT)
        if LAYOUT.band > 1 and ends_group:
            for padding in range(1, LAYOUT.band - tl.sum(scale_row) % LAYOUT.band):
                store_scales(scales_ptr, scales * 0, scale_row + padding, exists, LAYOUT)


def allocate_rows(
    format: TokenFormat,
    rows: int,
    scale_rows: int,
    global_scale: Tensor | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Quantized:
    """Uninitialized rows to unpack into. The arguments are those of `allocate_quantized`."""
    return allocate_quantized(format.spec, rows, format.hidden, format.layout, scale_rows, global_scale, device, dtype)


def unpack_into(
    format: TokenFormat, messages: Tensor, out: Quantized, row_map: RowMap | None, use_triton: bool
) -> None:
    """Fill `out` from messages or slots, uint8 [n, at least token_size].

    Without `row_map`, row i comes from message i, and all rows are one group.
    """
    if use_triton:
        with launching_on(messages.device):
            unpack_into_triton(format, messages, out, row_map)
    else:
        _unpack_into_torch(format, messages, out, row_map)


def unpack_into_triton(format: TokenFormat, messages: Tensor, out: Quantized, row_map: RowMap | None) -> None:
    num_rows = len(out.data)
    if not num_rows:
        return
    plan = UnpackPlan(format, format.layout, stride=messages.shape[1])
    warps = max(1, min(8, triton.next_power_of_2(format.payload_size) // 1024))
    launch = bind(_unpack_kernel, plan, num_warps=warps)
    map_fields = [None] * 3 if row_map is None else [row_map.sources, row_map.scale_rows, row_map.ends_group]
    launch(num_rows, aligned(messages), out.data, out.scales, out.row_scales, *map_fields, num_rows)


def _unpack_into_torch(format: TokenFormat, messages: Tensor, out: Quantized, row_map: RowMap | None) -> None:
    rows = torch.arange(len(out.data), device=messages.device)
    scale_rows = rows
    if row_map is not None:
        rows = rows[row_map.sources >= 0]
        messages = messages[row_map.sources[rows]]
        scale_rows = row_map.scale_rows[rows]
    unpacked = unpack_torch(format, messages, global_scale=None, dtype=out.data.dtype)
    out.data[rows] = unpacked.data
    if out.row_scales is not None and unpacked.row_scales is not None:
        out.row_scales[rows] = unpacked.row_scales
    if out.scales is not None and unpacked.scales is not None:
        layout = format.layout
        flat = out.scales.view(-1)
        flat.view(-1, layout.band * layout.width)[scale_rows // layout.band] = 0
        flat[layout.offsets_of_rows(scale_rows)[:, : layout.blocks]] = unpacked.scales
