"""What a rank holds after a dispatch: one row for each (token, local expert), ready for a grouped GEMM."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp4_moe_kernels.formats.layouts import first_tiles, pad_expert_offsets
from fp4_moe_kernels.formats.message import TokenFormat
from fp4_moe_kernels.formats.rows import Quantized
from fp4_moe_kernels.formats.spec import round_up
from fp4_moe_kernels.messages import allocate_rows, unpack_into


@dataclass(frozen=True)
class Received:
    """Rows go by group, then sender, then the token's index there. Rows past the last group are unspecified.

    A group is a local expert. A fused shared expert is group 0 and moves the others up by one.

    rows: payload, block scales and row scales of [capacity] rows.
    row_offsets: int32 [groups + 1]. expert_ids: int32 [groups].
    src_info: int32 [capacity, 2], the token's index on its sender and the expert's place among its ids
        (-1 for the shared expert).
    counts: int32 [groups, ranks], the rows from each sender.
    scale_starts: [groups], the row of the scale layout at which each group's scales begin.
    """

    rows: Quantized
    row_offsets: Tensor
    expert_ids: Tensor
    src_info: Tensor
    counts: Tensor
    scale_starts: Tensor

    @property
    def scales_offset(self) -> Tensor:
        """int32 [groups]: `pad_expert_offsets`, for the interleaved layout."""
        return pad_expert_offsets(self.row_offsets)

    def group(self, index: int) -> Quantized:
        """One group's rows, with row-major scales. This reads the offsets back from the device."""
        q, (start, end) = self.rows, self.row_offsets[index : index + 2].tolist()
        scale_rows = self.scale_starts[index] + torch.arange(end - start, device=q.data.device)
        scales = None if q.scales is None else q.scale_layout.gather(q.scales.view(-1), scale_rows)
        row_scales = None if q.row_scales is None else q.row_scales[start:end]
        return Quantized(q.format, q.data[start:end], scales, row_scales, q.global_scale)


@dataclass(frozen=True)
class Grouping:
    """The sorting of received pairs, all on the device. `order` lists pairs by row."""

    order: Tensor
    group_of_row: Tensor
    row_offsets: Tensor
    counts: Tensor


def sort_by_group(groups: Tensor, num_groups: int, ranks: int, capacity: int) -> Grouping:
    """groups: [ranks * slots, choices], with -1 where a pair has none here."""
    sender = torch.arange(ranks, device=groups.device).repeat_interleave(groups.numel() // ranks)
    keys = groups.flatten().where(groups.flatten() >= 0, num_groups) * ranks + sender
    keys, order = keys.sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(num_groups * ranks + 1, device=keys.device), out_int32=True)
    row_offsets = starts[::ranks].contiguous()
    # Only a token that names one expert twice can overflow.
    torch._assert_async(row_offsets[-1] <= capacity, "More rows arrived than fit: a token's experts must be distinct.")
    return Grouping(order[:capacity], keys[:capacity] // ranks, row_offsets, starts.diff().view(num_groups, ranks))


def unpack_groups(
    format: TokenFormat, inbox: Tensor, grouping: Grouping, choices: int, rows_per_group: int,
    arena: Tensor | None, global_scale: Tensor | None, dtype: torch.dtype, triton: bool,
) -> Received:  # fmt: skip
    """`rows_per_group` is the fixed stride of the CDNA4 layout and of the arena."""
    offsets, device = grouping.row_offsets, inbox.device
    groups, capacity = len(offsets) - 1, len(grouping.order)
    expert_ids = torch.arange(groups, dtype=torch.int32, device=device)
    if format.scale_layout == "rows":
        starts, scale_rows = offsets[:-1], capacity
    elif format.scale_layout == "interleaved" and arena is None:
        starts, scale_rows = 128 * first_tiles(offsets), round_up(capacity + 1, 128) + 128 * (groups - 1)
    else:
        starts, scale_rows = rows_per_group * expert_ids, rows_per_group * groups
    row, group = torch.arange(capacity, device=device), grouping.group_of_row.clamp(max=groups - 1)
    message = grouping.order // choices
    places = [message.where(row < offsets[-1], -1), starts[group] + row - offsets[group], row + 1 == offsets[group + 1]]
    out = allocate_rows(format, capacity, scale_rows if arena is None else 0, global_scale, dtype, device)
    unpack_into(
        format, inbox, out if arena is None else replace(out, scales=None), torch.stack(places, 1).int(), triton
    )
    position = grouping.order % choices
    src_info = torch.stack([format.source_indices(inbox)[message], position.where(position < format.top_k, -1)], 1)
    rows = out if arena is None else replace(out, scales=arena)
    return Received(rows, offsets, expert_ids, src_info.int(), grouping.counts, starts)
