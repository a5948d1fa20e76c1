"""The ranks of an exchange, and which of them owns each expert."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from fp4_moe_kernels.formats.message import NO_EXPERT

# (output, input, bytes from each rank, bytes to each rank), as `torch.distributed.all_to_all_single` takes them.
# Both tensors are flat uint8.
AllToAll = Callable[[Tensor, Tensor, list[int], list[int]], object]


class Ranks:
    """The arguments are those of `Exchange`.

    rank, size: this process's number in the group, and the number of ranks.
    owners: int32 [experts], the rank that holds each expert, or -1.
    local_numbers: int32 [experts], each expert's number on its owner.
    experts_held: how many experts each rank holds.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_experts: int,
        owners: Sequence[int] | None,
        device: torch.device,
        all_to_all: AllToAll | None,
    ) -> None:
        self.group = group
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        self.device = device
        self._all_to_all = all_to_all
        if owners is None:
            if num_experts % self.size:
                raise ValueError(f"{num_experts} experts do not divide among {self.size} ranks. Give owners.")
            owners = [expert * self.size // num_experts for expert in range(num_experts)]
        if not 0 < len(owners) == num_experts < NO_EXPERT or set(owners) - {-1} != set(range(self.size)):
            raise ValueError(
                f"An exchange needs 1 to {NO_EXPERT - 1} experts, each owned by one of the {self.size} ranks, "
                "with at least one on every rank."
            )

        self.experts_held = [0] * self.size
        local_numbers = []
        for owner in owners:
            if owner < 0:
                local_numbers.append(-1)
            else:
                local_numbers.append(self.experts_held[owner])
                self.experts_held[owner] += 1
        self.owners = torch.tensor(owners, dtype=torch.int32, device=device)
        self.local_numbers = torch.tensor(local_numbers, dtype=torch.int32, device=device)

    def all_to_all(self, rows: Tensor, rows_to: Sequence[int], rows_from: Sequence[int]) -> Tensor:
        """Send the next `rows_to[r]` rows to each rank r, and return the `rows_from[r]` of each, in rank order."""
        received = rows.new_empty(sum(rows_from), *rows.shape[1:])
        row_bytes = rows.shape[1:].numel() * rows.itemsize
        bytes_from = [count * row_bytes for count in rows_from]
        bytes_to = [count * row_bytes for count in rows_to]
        if self._all_to_all is None:
            dist.all_to_all_single(_as_bytes(received), _as_bytes(rows), bytes_from, bytes_to, group=self.group)
        else:
            self._all_to_all(_as_bytes(received), _as_bytes(rows), bytes_from, bytes_to)
        return received

    def all_gather(self, values: Tensor) -> Tensor:
        """[ranks, n], from each rank's `values` [n]."""
        one_each = [1] * self.size
        return self.all_to_all(values.repeat(self.size, 1), rows_to=one_each, rows_from=one_each)

    def is_capturing(self) -> bool:
        """Whether a CUDA graph is being captured, so that nothing may be read back from the device."""
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)
