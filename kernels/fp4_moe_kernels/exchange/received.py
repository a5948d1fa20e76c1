"""What a rank holds after a dispatch: one row for each (token, local expert), ready for a grouped GEMM."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp4_moe_kernels.exchange.unpack import RowMap, allocate_rows, unpack_into
from fp4_moe_kernels.formats.layouts import first_tiles, pad_expert_offsets
from fp4_moe_kernels.formats.message import TokenFormat
from fp4_moe_kernels.formats.rows import Quantized
from fp4_moe_kernels.formats.spec import round_up


@dataclass(frozen=True)
class Received:
    """Rows go by group, then sender, then the token's index there. Rows past the last group are unspecified.

    A group is a local expert. A fused shared expert is group 0 and moves the others up by one.

    rows: payload, block scales and row scales of as many rows as can ever arrive.
    row_offsets: int32 [groups + 1]. expert_ids: int32 [groups].
    src_info: int32 [rows, 2], the token's index on its sender and the expert's place among its ids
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
        rows = self.rows
        start, end = self.row_offsets[index : index + 2].tolist()
        scale_rows = self.scale_starts[index] + torch.arange(end - start, device=rows.data.device)
        return Quantized(
            format=rows.format,
            data=rows.data[start:end],
            scales=None if rows.scales is None else rows.scale_layout.gather(rows.scales.view(-1), scale_rows),
            row_scales=None if rows.row_scales is None else rows.row_scales[start:end],
            global_scale=rows.global_scale,
        )


@dataclass(frozen=True)
class Grouping:
    """Pairs sorted into rows, all on the device. A pair's number is `slot * num_choices + choice`.

    pair_of_row, group_of_row: int64 [rows]. Past the last group's rows, the pairs are ones that have no group.
    row_offsets, counts: as in `Received`.
    """

    num_slots: int
    num_choices: int
    pair_of_row: Tensor
    group_of_row: Tensor
    row_offsets: Tensor
    counts: Tensor

    def row_of_pair(self) -> Tensor:
        """int32 [slots, choices]. For a pair that has no group it is some valid row."""
        device = self.pair_of_row.device
        rows = torch.zeros(self.num_slots * self.num_choices, dtype=torch.int32, device=device)
        rows[self.pair_of_row] = torch.arange(len(self.pair_of_row), dtype=torch.int32, device=device)
        return rows.view(self.num_slots, self.num_choices)


def sort_by_group(groups: Tensor, senders: Tensor, *, num_groups: int, num_senders: int, num_rows: int) -> Grouping:
    """Sort pairs by group, then sender, then slot, and keep the first `num_rows`.

    groups: integers [slots, choices], with -1 for a pair that has none. senders: integers [slots].
    """
    keys = groups.where(groups >= 0, num_groups) * num_senders + senders[:, None]
    keys, pair_of_row = keys.flatten().sort(stable=True)
    every_key = torch.arange(num_groups * num_senders + 1, device=keys.device)
    starts = torch.searchsorted(keys, every_key, out_int32=True)
    row_offsets = starts[::num_senders].contiguous()
    # Only a token that names one expert twice can overflow.
    torch._assert_async(row_offsets[-1] <= num_rows, "More rows arrived than fit: a token's experts must be distinct.")
    return Grouping(
        num_slots=groups.shape[0],
        num_choices=groups.shape[1],
        pair_of_row=pair_of_row[:num_rows],
        group_of_row=keys[:num_rows] // num_senders,
        row_offsets=row_offsets,
        counts=starts.diff().view(num_groups, num_senders),
    )


def unpack_groups(
    format: TokenFormat,
    slots: Tensor,
    grouping: Grouping,
    *,
    token_of_slot: Tensor,
    rows_per_group: int,
    arena: Tensor | None,
    global_scale: Tensor | None,
    dtype: torch.dtype,
    use_triton: bool,
) -> Received:
    """Copy each pair's token from its slot to its row.

    slots: uint8 [slots, at least token_size].
    token_of_slot: int32 [grouping.num_slots], each token's index on its sender.
    rows_per_group: the fixed stride of the CDNA4 layout and of the arena.
    arena: the block scales, if the senders have already laid them out.
    """
    device = slots.device
    offsets = grouping.row_offsets
    num_groups = len(offsets) - 1
    num_rows = len(grouping.pair_of_row)
    expert_ids = torch.arange(num_groups, dtype=torch.int32, device=device)
    if arena is not None:
        scale_starts = rows_per_group * expert_ids
        scale_rows = 0
    elif format.scale_layout == "cdna4":
        scale_starts = rows_per_group * expert_ids
        scale_rows = rows_per_group * num_groups
    elif format.scale_layout == "interleaved":
        scale_starts = 128 * first_tiles(offsets)
        scale_rows = round_up(num_rows + 1, 128) + 128 * (num_groups - 1)
    else:
        scale_starts = offsets[:-1]
        scale_rows = num_rows

    row = torch.arange(num_rows, device=device)
    group = grouping.group_of_row.clamp(max=num_groups - 1)
    slot = grouping.pair_of_row // grouping.num_choices
    row_map = RowMap(
        sources=slot.where(row < offsets[-1], -1).int(),
        scale_rows=(scale_starts[group] + row - offsets[group]).int(),
        ends_group=(row + 1 == offsets[group + 1]).int(),
    )
    rows = allocate_rows(format, num_rows, scale_rows, global_scale, dtype, device)
    if arena is None:
        unpack_into(format, slots, rows, row_map, use_triton)
    else:
        unpack_into(format, slots, replace(rows, scales=None), row_map, use_triton)
        rows = replace(rows, scales=arena)

    choice = grouping.pair_of_row % grouping.num_choices
    return Received(
        rows=rows,
        row_offsets=offsets,
        expert_ids=expert_ids,
        src_info=torch.stack([token_of_slot[slot], choice.where(choice < format.top_k, -1)], dim=1).int(),
        counts=grouping.counts,
        scale_starts=scale_starts,
    )
