"""The one-sided transport: kernels write straight into the peers' memory, and only what each peer needs.

Buffers are reused every round. That is safe because the two directions alternate: a rank signals its results only
after it has read its slots, and signals its next slots only after it has read the results.
"""

import tempfile
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from fp4_moe_kernels.backends.base import local_experts
from fp4_moe_kernels.exchange.ranks import Ranks
from fp4_moe_kernels.exchange.returns import ReturnPlan, sum_returned_rows, write_returned_rows
from fp4_moe_kernels.exchange.send import Destination, Outgoing, send
from fp4_moe_kernels.exchange.signal import NOT_YET, handshake
from fp4_moe_kernels.exchange.transport import Inbox, Transport
from fp4_moe_kernels.formats.layouts import ScaleLayout
from fp4_moe_kernels.formats.message import TokenFormat
from fp4_moe_kernels.formats.spec import round_up

_PART_ALIGNMENT = 512  # bytes, of each part of a buffer
_NUM_FLAG_SETS = 4


class PeerBuffer:
    """Zeroed bytes on every rank, which the other ranks can write to. All ranks make theirs together.

    own: uint8 [size], this rank's.
    peer_offsets: int64 [ranks], how many bytes past `own` each rank's lies in this process.
    """

    def __init__(self, size: int, ranks: Ranks) -> None:
        self._buffers = _map_device_memory(size, ranks) if ranks.device.type == "cuda" else _map_files(size, ranks)
        self.own = self._buffers[ranks.rank].zero_()
        offsets = [buffer.data_ptr() - self.own.data_ptr() for buffer in self._buffers]
        self.peer_offsets = torch.tensor(offsets, device=ranks.device)
        _wait_for_all(ranks)


class OneSided(Transport):
    """arena_rows: the rows of the scale arena, or 0 for none. timeout: seconds to wait for a peer's signal."""

    def __init__(self, format: TokenFormat, ranks: Ranks, capacity: int, arena_rows: int, timeout: float) -> None:
        arena_layout = ScaleLayout("interleaved", format.num_scales)
        super().__init__(format, ranks, capacity, arena=arena_layout if arena_rows else None)
        self.timeout = timeout

        flags_size = _NUM_FLAG_SETS * round_up(8 * ranks.size, _PART_ALIGNMENT)
        slots_size = round_up(ranks.size * capacity * format.slot_size, _PART_ALIGNMENT)
        arena_size = arena_rows * arena_layout.width
        self._buffer = PeerBuffer(flags_size + slots_size + arena_size, ranks)
        flags, self._slots, self.arena = self._buffer.own.split([flags_size, slots_size, arena_size])
        flag_sets = flags.view(torch.int64).fill_(NOT_YET.value).chunk(_NUM_FLAG_SETS)
        self._slots_flags = flag_sets[0]
        self._results_flags = flag_sets[1]
        # These two take turns: counts may be swapped twice running, and a peer may not have read the first yet.
        self._counts_flags = [flag_sets[2], flag_sets[3]]
        # Making this buffer also waits until every rank has set its flags.
        self._return_buffers = [PeerBuffer(capacity * ranks.size * format.hidden * 2, ranks)]

    def swap_counts(self, count: int) -> list[int]:
        self._counts_flags.reverse()
        counts = self._handshake(self._counts_flags[0], count).tolist()
        if NOT_YET.value in counts:
            raise RuntimeError(f"Rank {counts.index(NOT_YET.value)} did not signal within {self.timeout} s.")
        return counts

    def deliver(self, tokens: Outgoing, counts: Sequence[int], arena_rows: Tensor | None = None) -> Inbox:
        """arena_rows: int32 [tokens, top_k], each pair's row in its owner's arena, if there is one."""
        rank = self.ranks.rank
        destination = Destination(
            slots=self._slots,
            first_slot=sum(counts[:rank]),
            peer_offsets=self._buffer.peer_offsets,
            arena=None if arena_rows is None else self.arena,
            arena_rows=arena_rows,
        )
        send(self._send, tokens, counts[rank], destination, self.ranks.owners)
        self._publish(self._slots_flags, counts)
        num_slots = sum(counts)
        arrived = self._slots[: num_slots * self.format.slot_size].view(num_slots, self.format.slot_size)
        return Inbox.of(self.format, arrived, counts)

    def send_back(self, rows: Tensor, inbox: Inbox, topk_ids: Tensor) -> Tensor:
        ranks = self.ranks
        plan = ReturnPlan(
            width=rows.shape[-1],
            top_k=self.format.top_k,
            row_per_choice=rows.ndim == 3,
            num_experts=len(ranks.owners),
            num_ranks=ranks.size,
            rank=ranks.rank,
            capacity=self.capacity,
        )
        size = self.capacity * plan.rows_per_token * plan.width * rows.itemsize
        buffer = self._return_buffer(size)
        returned = buffer.own[:size].view(rows.dtype).view(self.capacity, plan.rows_per_token, plan.width)
        write_returned_rows(
            plan, rows, inbox.topk_ids, self.origins(inbox), ranks.owners, returned, buffer.peer_offsets
        )
        self._publish(self._results_flags, inbox.counts)
        if plan.row_per_choice:
            has_owner = local_experts(topk_ids, ranks.size, expert_map=ranks.owners) >= 0
            return returned[: len(topk_ids)].where(has_owner[..., None], 0)
        return sum_returned_rows(plan, returned, topk_ids, ranks.owners)

    def _return_buffer(self, size: int) -> PeerBuffer:
        """One of at least `size` bytes. Those that it outgrows are kept, since a CUDA graph may still use them."""
        if size > len(self._return_buffers[-1].own):
            if self.ranks.is_capturing():
                raise RuntimeError("These rows need a larger buffer. Combine them once before capturing a CUDA graph.")
            self._return_buffers.append(PeerBuffer(size, self.ranks))
        return self._return_buffers[-1]

    def _publish(self, flags: Tensor, counts: Sequence[int]) -> None:
        """Tell the peers that this rank's writes are done, and have the device wait for theirs."""
        # Where a rank writes follows from the counts, so all must have the same. Integers hash alike in any process.
        checksum = hash(tuple(counts)) % 2**31
        signalled = self._handshake(flags, checksum)
        # On a GPU this fails on the device, with no wait for the host.
        torch._assert_async(
            (signalled == checksum).all(),
            f"A peer did not signal within {self.timeout} s, or was given other token counts.",
        )

    def _handshake(self, flags: Tensor, value: int) -> Tensor:
        return handshake(flags, self._buffer.peer_offsets, self.ranks.rank, value, self.timeout)


def _wait_for_all(ranks: Ranks) -> None:
    if ranks.device.type == "cuda":
        torch.cuda.synchronize(ranks.device)
    dist.barrier(ranks.group)


def _map_device_memory(size: int, ranks: Ranks) -> list[Tensor]:
    """Each rank's buffer of `size` bytes, as this process sees it."""
    from torch.distributed import _symmetric_memory as symmetric

    own = symmetric.empty(size, dtype=torch.uint8, device=ranks.device)
    handle = symmetric.rendezvous(own, ranks.group or dist.distributed_c10d._get_default_group())
    return [own if rank == ranks.rank else handle.get_buffer(rank, (size,), torch.uint8) for rank in range(ranks.size)]


def _map_files(size: int, ranks: Ranks) -> list[Tensor]:
    """As `_map_device_memory`, between processes on a CPU."""
    with tempfile.NamedTemporaryFile(prefix="fp4-moe-") as file:  # gone once every peer has mapped it
        file.truncate(size)
        names = [""] * ranks.size
        dist.all_gather_object(names, file.name, ranks.group)
        buffers = [torch.from_file(name, shared=True, size=size, dtype=torch.uint8) for name in names]
        dist.barrier(ranks.group)
    return buffers
