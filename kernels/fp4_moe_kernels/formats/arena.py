"""The scale arena: interleaved scales that senders write for a receiver, behind its messages."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp4_moe_kernels.formats.layouts import ScaleLayout
from fp4_moe_kernels.formats.message import TokenFormat


@dataclass(frozen=True)
class ScaleArena:
    """Each local expert has `rows_per_expert` rows, so a GEMM reads its scales with no unpacking.

    message_capacity: the messages that lie before the arena in the receiver's allocation. With 0 there is
    no arena, and `scatter_row_scales` changes no byte.
    """

    format: TokenFormat
    num_experts: int
    rows_per_expert: int
    message_capacity: int

    def __post_init__(self) -> None:
        if not self.format.num_scales:
            raise ValueError(f"{self.format.format} has no block scales to put in an arena.")
        if self.rows_per_expert <= 0 or self.rows_per_expert % 128:
            raise ValueError(f"rows_per_expert must be a positive multiple of 128, not {self.rows_per_expert}.")

    @property
    def layout(self) -> ScaleLayout:
        return ScaleLayout("interleaved", self.format.num_scales)

    @property
    def offset(self) -> int:
        """The byte of the allocation at which the arena begins."""
        return self.message_capacity * self.format.msg_size

    @property
    def size(self) -> int:
        """In bytes."""
        if not self.message_capacity:
            return 0
        return self.num_experts * self.rows_per_expert * self.layout.width

    def scatter_row_scales(
        self, allocation: Tensor, messages: Tensor, local_experts: Tensor, final_rows: Tensor
    ) -> None:
        """Write each message's scales at its row within its expert, counted across all senders.

        allocation: the receiver's flat uint8 buffer.
        messages: uint8 [n, msg_size]. local_experts, final_rows: integers [n].

        Unused rows are left alone, and the messages keep their scales. The one-sided exchange does the same inside
        its sending kernel.
        """
        if not self.message_capacity:
            return
        fits = (final_rows >= 0) & (final_rows < self.rows_per_expert)
        if not (fits & (local_experts >= 0) & (local_experts < self.num_experts)).all():
            raise ValueError(f"The arena has {self.num_experts} experts of {self.rows_per_expert} rows each.")
        first = self.format.scales_offset
        count = self.format.num_scales
        scales = torch.nn.functional.pad(messages[:, first : first + count], (0, self.layout.width - count))
        rows = local_experts.long() * self.rows_per_expert + final_rows
        allocation[self.offset + self.layout.offsets_of_rows(rows)] = scales
