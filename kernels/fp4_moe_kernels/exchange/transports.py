"""How slots reach the other ranks. A slot is a token's message, followed by its FP32 router weights.

Every rank fills the same number of slots for every rank, so no size depends on the routing.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fp4_moe_kernels.exchange.send import plan_send
from fp4_moe_kernels.exchange.signal import NOT_YET, handshake
from fp4_moe_kernels.formats.layouts import ScaleLayout
from fp4_moe_kernels.formats.message import TokenFormat, pack_torch, write_field
from fp4_moe_kernels.formats.spec import round_up
from fp4_moe_kernels.ops.launch import aligned
from fp4_moe_kernels.target import target_of

# (output, input), split evenly along the first axis
AllToAll = Callable[[Tensor, Tensor], object]


class Tokens(NamedTuple):
    """In the order of the sending kernel's arguments."""

    x: Tensor
    global_scale: Tensor | None
    ids: Tensor
    weights: Tensor


@dataclass(frozen=True, eq=False)
class Ranks:
    """owners: int32 [experts], the rank that holds each, or -1."""

    group: dist.ProcessGroup | None
    rank: int
    size: int
    owners: Tensor
    all_to_all: AllToAll


class Transport:
    def __init__(self, format: TokenFormat, ranks: Ranks, arena: ScaleLayout | None = None) -> None:
        self.format, self.ranks, self.device = format, ranks, ranks.owners.device
        self.slot_size = format.slot_size
        self._launch = plan_send(
            format, target_of(self.device).features, self.slot_size,
            ranks=ranks.size, rank=ranks.rank, num_experts=len(ranks.owners), arena=arena,
        )  # fmt: skip

    def _send(
        self, tokens: Tokens, slots: int, destinations: tuple[Tensor | None, ...], first: int, stride: int
    ) -> None:
        x, scale, ids, weights = tokens
        inputs = aligned(x), scale, aligned(ids), aligned(weights), self.ranks.owners
        self._launch(slots, *inputs, *destinations, len(x), first, stride)


class Collective(Transport):
    """Stages the slots locally, and moves them with one all-to-all."""

    def __init__(self, format: TokenFormat, ranks: Ranks, triton: bool) -> None:
        super().__init__(format, ranks)
        self.triton = triton

    def deliver(self, tokens: Tokens, slots: int) -> Tensor:
        """uint8 [ranks * slots, slot_size]: what every rank sent here."""
        if self.triton:
            staging = torch.empty(self.ranks.size * slots, self.slot_size, dtype=torch.uint8, device=self.device)
            self._send(tokens, slots, (staging, None, None, None), 0, slots)
        else:
            staging = self._pack(tokens, slots).repeat(self.ranks.size, 1)
        inbox = torch.empty_like(staging)
        self.ranks.all_to_all(inbox, staging)
        return inbox

    def _pack(self, tokens: Tokens, slots: int) -> Tensor:
        format, count = self.format, len(tokens.x)
        packed = torch.zeros(slots, self.slot_size, dtype=torch.uint8, device=self.device)
        write_field(packed[:count], 0, pack_torch(format, tokens.x, tokens.ids, tokens.global_scale))
        write_field(packed[:count], format.msg_size, tokens.weights)
        packed[count:, format.topk_info_offset : format.topk_info_offset + 2 * format.top_k] = 0xFF
        return packed


class OneSided(Transport):
    """The sending kernel writes into the peers' own memory: flags, then slots, then the scale arena.

    A buffer is reused each round. That is safe because a combine, which every rank must enter after reading
    its buffer, lies between any two dispatches.
    """

    def __init__(self, format: TokenFormat, ranks: Ranks, capacity: int, arena_rows: int, timeout: float) -> None:
        layout = ScaleLayout("interleaved", format.num_scales)
        super().__init__(format, ranks, layout if arena_rows else None)
        self.timeout = timeout
        sizes = [round_up(size, 512) for size in (8 * ranks.size, ranks.size * capacity * self.slot_size)]
        self._buffers = _map_peers(sum(sizes) + arena_rows * layout.width, ranks)
        own = self._buffers[ranks.rank].zero_()
        flags, self._slots, self.arena = own.split([*sizes, arena_rows * layout.width])
        self._flags = flags.view(torch.int64).fill_(NOT_YET.value)
        self._peers = torch.tensor([peer.data_ptr() - own.data_ptr() for peer in self._buffers], device=self.device)
        if own.is_cuda:
            torch.cuda.synchronize(self.device)
        dist.barrier(ranks.group)

    def deliver(self, tokens: Tokens, slots: int, arena_rows: Tensor | None = None) -> Tensor:
        """As `Collective.deliver`. arena_rows: int32 [tokens, top_k], each pair's row in its owner's arena."""
        arena = None if arena_rows is None else self.arena
        self._send(tokens, slots, (self._slots, self._peers, arena, arena_rows), self.ranks.rank * slots, 0)
        counts = handshake(self._flags, self._peers, self.ranks.rank, slots, self.timeout)
        # On a GPU this fails on the device, with no wait for the host.
        torch._assert_async(
            (counts == slots).all(),
            f"A peer did not signal its dispatch within {self.timeout} s, or sent another number of slots.",
        )
        return self._slots[: self.ranks.size * slots * self.slot_size].view(-1, self.slot_size)


def _map_peers(size: int, ranks: Ranks) -> list[Tensor]:
    """Each rank's buffer of `size` bytes, as this process sees it."""
    if ranks.owners.is_cuda:
        from torch.distributed import _symmetric_memory as symmetric

        own = symmetric.empty(size, dtype=torch.uint8, device=ranks.owners.device)
        handle = symmetric.rendezvous(own, ranks.group or dist.distributed_c10d._get_default_group())
        return [own if r == ranks.rank else handle.get_buffer(r, (size,), torch.uint8) for r in range(ranks.size)]
    with tempfile.NamedTemporaryFile(prefix="fp4-moe-") as file:  # gone once every peer has mapped it
        file.truncate(size)
        names: list[str] = [""] * ranks.size
        dist.all_gather_object(names, file.name, ranks.group)
        buffers = [torch.from_file(name, shared=True, size=size, dtype=torch.uint8) for name in names]
        dist.barrier(ranks.group)
    return buffers
