"""How tokens reach the other ranks, and how their results come back.

In one round, rank r sends `counts[r]` slots to every rank. All ranks know all the counts on the host, so no size
depends on the routing.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp4_moe_kernels.exchange.ranks import Ranks
from fp4_moe_kernels.exchange.send import Destination, Outgoing, plan_send, send
from fp4_moe_kernels.formats.layouts import ScaleLayout
from fp4_moe_kernels.formats.message import TokenFormat, pack_slots_torch, read_expert_ids, read_field
from fp4_moe_kernels.target import target_of


@dataclass(frozen=True)
class Inbox:
    """What all ranks sent here in one round, in rank order.

    slots: uint8 [slots, slot_size]. The payload is unspecified for a token that has no expert here.
    topk_ids: int32 [slots, top_k], with -1 for no expert.
    topk_weights: FP32 [slots, top_k].
    counts: the slots from each rank.
    """

    slots: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    counts: Sequence[int]

    @classmethod
    def of(cls, format: TokenFormat, slots: Tensor, counts: Sequence[int]) -> "Inbox":
        trailer = format.slot_trailer
        assert trailer.weights_offset is not None
        return cls(
            slots=slots,
            topk_ids=read_expert_ids(slots, trailer.ids_offset, format.top_k),
            topk_weights=read_field(slots, trailer.weights_offset, format.top_k, torch.float32),
            counts=counts,
        )


class Transport(ABC):
    """Every rank calls `deliver` and then `send_back`, once a round."""

    def __init__(self, format: TokenFormat, ranks: Ranks, capacity: int, arena: ScaleLayout | None = None) -> None:
        self.format = format
        self.ranks = ranks
        self.capacity = capacity
        self._origins = torch.arange(ranks.size * capacity, dtype=torch.int32, device=ranks.device).view(-1, capacity)
        self._send = plan_send(
            format,
            format.slot_trailer,
            target_of(ranks.device).features,
            num_ranks=ranks.size,
            rank=ranks.rank,
            num_experts=len(ranks.owners),
            arena=arena,
        )

    def origins(self, inbox: Inbox) -> Tensor:
        """int32 [slots]: each slot's `sender * capacity + token`, where `token` is its index on the sender."""
        return torch.cat([self._origins[sender, :count] for sender, count in enumerate(inbox.counts)])

    @abstractmethod
    def swap_counts(self, count: int) -> list[int]:
        """Every rank's `count`. The host waits for them."""

    @abstractmethod
    def deliver(self, tokens: Outgoing, counts: Sequence[int]) -> Inbox:
        """Send this rank's tokens. If they are fewer than its count, the slots behind them name no expert."""

    @abstractmethod
    def send_back(self, rows: Tensor, inbox: Inbox, topk_ids: Tensor) -> Tensor:
        """Return results to their tokens' ranks, where they are summed in FP32 and rounded once.

        rows: BF16 or FP16, either [slots, width] or, with a row for each choice, [slots, top_k, width].
            A row that none of this rank's experts added to is zero.
        topk_ids: [tokens, top_k], of the tokens that this rank sent.
        Returns [tokens, width] or [tokens, top_k, width].
        """


class Collective(Transport):
    """Stages the slots locally, and moves them with one all-to-all each way."""

    def __init__(self, format: TokenFormat, ranks: Ranks, capacity: int, use_triton: bool) -> None:
        super().__init__(format, ranks, capacity)
        self.use_triton = use_triton

    def swap_counts(self, count: int) -> list[int]:
        own = torch.full((1,), count, dtype=torch.int32, device=self.ranks.device)
        return self.ranks.all_gather(own).flatten().tolist()

    def deliver(self, tokens: Outgoing, counts: Sequence[int]) -> Inbox:
        ranks = self.ranks
        count = counts[ranks.rank]
        if self.use_triton:
            staging = torch.empty(ranks.size * count, self.format.slot_size, dtype=torch.uint8, device=ranks.device)
            send(self._send, tokens, count, Destination(staging, rank_stride=count), ranks.owners)
        else:
            assert tokens.topk_weights is not None
            slots = pack_slots_torch(
                self.format, tokens.x, tokens.topk_ids, tokens.topk_weights, tokens.global_scale, num_slots=count
            )
            staging = slots.repeat(ranks.size, 1)
        arrived = ranks.all_to_all(staging, rows_to=[count] * ranks.size, rows_from=counts)
        return Inbox.of(self.format, arrived, counts)

    def send_back(self, rows: Tensor, inbox: Inbox, topk_ids: Tensor) -> Tensor:
        ranks = self.ranks
        count = inbox.counts[ranks.rank]
        returned = ranks.all_to_all(rows, rows_to=inbox.counts, rows_from=[count] * ranks.size)
        return returned.unflatten(0, (ranks.size, count))[:, : len(topk_ids)].sum(0)
