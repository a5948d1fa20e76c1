"""`Exchange`: a token travels once to each rank that owns any of its experts, and comes back as one row."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from fp4_moe_kernels.backends.base import local_experts
from fp4_moe_kernels.exchange.received import Received, sort_by_group, unpack_groups
from fp4_moe_kernels.exchange.transports import AllToAll, Collective, OneSided, Ranks, Tokens
from fp4_moe_kernels.experts import Fp4Experts
from fp4_moe_kernels.formats.message import NO_EXPERT, Messages, TokenFormat, read_field
from fp4_moe_kernels.formats.spec import round_up
from fp4_moe_kernels.messages import check_tokens
from fp4_moe_kernels.ops.combine import plan_combine
from fp4_moe_kernels.ops.launch import aligned
from fp4_moe_kernels.ops.route import Router, Routing
from fp4_moe_kernels.quantizer import static_multiplier
from fp4_moe_kernels.target import Features, launching_on, target_of, uses_triton


@dataclass(frozen=True)
class _Round:
    """What a dispatch leaves for its combine."""

    tokens: int
    ids: Tensor
    weights: Tensor
    row_of_pair: Tensor
    has_shared: bool
    rows: int


class Exchange:
    """Every rank of `group` makes one with the same arguments, and makes the same calls in the same order.

    Sizes are fixed by the arguments and nothing waits for the host, so CUDA graphs capture the calls.

    capacity: the most tokens that a rank sends in one round.
    owners: the rank of each expert, or -1; by default equal runs in order. A rank numbers its own in order.
    one_sided: write straight into the peers' memory, instead of calling an all-to-all. It needs Triton.
    arena: with `one_sided`, senders also write each expert's interleaved scales for the receiver.
    timeout: seconds that a one-sided dispatch waits for its peers before it fails.
    max_padded_rows: the rows that each group has in the CDNA4 layout or the arena; by default, enough.
    all_to_all: takes the place of `torch.distributed.all_to_all_single`.
    """

    def __init__(
        self,
        format: TokenFormat,
        num_experts: int,
        capacity: int,
        group: dist.ProcessGroup | None = None,
        device: str | torch.device = "cpu",
        *,
        backend: str = "auto",
        owners: Sequence[int] | None = None,
        one_sided: bool = False,
        arena: bool = False,
        timeout: float = 60.0,
        max_padded_rows: int | None = None,
        all_to_all: AllToAll | None = None,
    ) -> None:
        rank, size = dist.get_rank(group), dist.get_world_size(group)
        if owners is None and num_experts % size:
            raise ValueError(f"{num_experts} experts do not divide among {size} ranks. Give owners.")
        owners = owners or [expert * size // num_experts for expert in range(num_experts)]
        if not (0 < len(owners) == num_experts < NO_EXPERT and capacity > 0 and max(owners) < size and rank in owners):
            raise ValueError(
                f"An exchange needs a positive capacity and 1 to {NO_EXPERT - 1} experts, each owned by one of the "
                f"{size} ranks, with at least one on every rank."
            )
        if arena and not (one_sided and format.scale_layout == "interleaved"):
            raise ValueError('The arena needs one_sided=True and a format with scale_layout="interleaved".')
        band = format.layout.band
        self.rows_per_group = max_padded_rows or round_up(size * capacity, band)
        if self.rows_per_group % band or self.rows_per_group < size * capacity:
            raise ValueError(
                f"One expert can get all {size * capacity} tokens, so max_padded_rows must be at least that, "
                f"and a multiple of {band}; it is {max_padded_rows}."
            )
        self.format, self.capacity, self.has_arena = format, capacity, arena
        self.device = torch.empty(0, device=device).device
        backend = "triton" if one_sided and backend == "auto" else backend
        self.triton = uses_triton(backend, target_of(self.device, backend))
        if one_sided and not self.triton:
            raise ValueError("One-sided dispatch is done by Triton kernels. Use the triton backend.")

        held = [0] * (size + 1)
        places = []  # of each expert on its owner
        for owner in owners:
            places.append(held[owner])
            held[owner] += 1
        table = torch.tensor([owners, places], dtype=torch.int32, device=self.device)
        self.num_local, self._places = held[rank], table[1].clone()
        self.expert_map = self._places.where(table[0] == rank, -1)
        all_to_all = all_to_all or functools.partial(dist.all_to_all_single, group=group)
        self._ranks = Ranks(group, rank, size, table[0].clone(), all_to_all)
        self._transport: Collective | OneSided = (
            OneSided(format, self._ranks, capacity, max(held[:size]) * self.rows_per_group * arena, timeout)
            if one_sided
            else Collective(format, self._ranks, self.triton)
        )
        self._round: _Round | None = None

    def __call__(
        self, experts: Fp4Experts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, most_tokens: int | None = None
    ) -> Tensor:
        """The whole layer, where `experts` holds this rank's share.

        most_tokens: the largest batch on any rank, the same number on all. With it, no more slots than that are
        sent, and a batch over the capacity goes in several rounds. Without it, such a batch is an error.
        """
        format = self.format
        takes = experts.activation_format, experts.hidden, experts.num_experts
        if format.prequantized or self.has_arena or (format.spec, format.hidden, self.num_local) != takes:
            raise ValueError(
                f"These experts ({experts.extra_repr()}) do not fit an exchange of {self.format} with "
                f"{self.num_local} experts here. Use experts.token_format(top_k), and no arena."
            )
        x, topk_weights = experts.move_weights_to_inputs(x, topk_weights)
        total = self._check(x, topk_weights, topk_ids, most_tokens)
        results = []
        for first in range(0, total, self.capacity):
            part, slots = slice(first, first + self.capacity), min(self.capacity, total - first)
            tokens = Tokens(x[part], experts.layer.input_scale, topk_ids[part], topk_weights[part].float())
            inbox, ids, weights = self._deliver(tokens, slots)
            partial = experts.layer.forward(Messages(format, inbox, x.dtype), weights, ids, self.expert_map)
            results.append(self._send_back(partial, len(tokens.x)))
        return results[0] if len(results) == 1 else torch.cat([x[:0], *results])

    def dispatch(
        self,
        x: Tensor,
        topk_weights: Tensor | None,
        topk_ids: Tensor,
        *,
        global_scale: float | Tensor | None = None,
        shared_expert: bool = False,
    ) -> Received:
        """Send the tokens, and unpack what arrives by expert. `combine` must come next.

        shared_expert: this rank's own tokens come first, as group 0. They are never sent.
        """
        if shared_expert and self.has_arena:
            raise ValueError("The arena has no rows for a shared expert. Use arena=False.")
        weights = torch.ones_like(topk_ids, dtype=torch.float32) if topk_weights is None else topk_weights.float()
        slots, ranks, top_k = self._check(x, weights, topk_ids, None), self._ranks, self.format.top_k
        scale = static_multiplier(self.format.spec, global_scale, self.device)
        inbox, ids, weights = self._deliver(Tokens(x, scale, topk_ids, weights), slots)
        groups = local_experts(ids, self.num_local, self.expert_map)
        if shared_expert:  # one more choice, which only this rank's own tokens make
            groups = pad(groups + (groups >= 0), (0, 1), value=-1)
            groups[ranks.rank * slots : ranks.rank * slots + len(x), -1] = 0
        rows = slots * (ranks.size * min(top_k, self.num_local) + shared_expert)
        grouping = sort_by_group(groups, self.num_local + shared_expert, ranks.size, rows)
        row_of_pair = torch.zeros(groups.numel(), dtype=torch.int32, device=self.device)
        row_of_pair[grouping.order] = torch.arange(rows, dtype=torch.int32, device=self.device)
        row_of_pair = row_of_pair.view_as(groups)[:, :top_k].contiguous()
        self._round = _Round(len(x), ids, weights, row_of_pair, shared_expert, rows)
        arena = self._transport.arena if self.has_arena and isinstance(self._transport, OneSided) else None
        dtype = torch.bfloat16 if self.format.prequantized else x.dtype
        return unpack_groups(
            self.format, inbox, grouping, groups.shape[1], self.rows_per_group, arena, scale, dtype, self.triton
        )

    def combine(self, rows: Tensor, weighted: bool = True) -> Tensor:
        """Each token's weighted sum [tokens, width], from the experts' 16-bit outputs for the received rows.

        A shared expert's row is added with weight 1. Unless `weighted`, the result is the rows themselves,
        [tokens, top_k, width], and the shared expert's are left where they are.
        """
        round = self._round
        if round is None or rows.ndim != 2 or len(rows) != round.rows or rows.itemsize != 2:
            raise ValueError("combine follows dispatch, and takes one BF16 or FP16 row for each row of its result.")
        self._round = None
        if weighted and self.triton:
            combine = plan_combine(
                Router(self.num_local, len(self.expert_map), self.format.top_k),
                hidden=rows.shape[1],
                width=rows.shape[1],
                split=1,
                tokens=len(round.ids),
                dtype=rows.dtype,
                features=Features(),
            )
            with launching_on(self.device):
                routing = Routing(round.ids, self.expert_map, row_of_pair=round.row_of_pair)
                partial = combine(aligned(rows), round.weights, routing)
        else:
            here = local_experts(round.ids, self.num_local, self.expert_map)[..., None] >= 0
            partial = rows[round.row_of_pair]
            partial = (partial * round.weights[..., None]).where(here, 0).sum(1) if weighted else partial.where(here, 0)
        total = self._send_back(partial.to(rows.dtype), round.tokens)
        return total + rows[: round.tokens] if weighted and round.has_shared else total

    def _check(self, x: Tensor, weights: Tensor, ids: Tensor, most_tokens: int | None) -> int:
        """The slots that every rank will fill."""
        check_tokens(self.format, x, ids)
        if weights.shape != ids.shape or x.device != self.device or weights.device != self.device:
            raise ValueError(f"topk_weights must be shaped like topk_ids, and all inputs be on {self.device}.")
        if self._round is not None:
            raise RuntimeError("The last dispatch has had no combine. The two must alternate.")
        limit = self.capacity if most_tokens is None else most_tokens
        if len(x) > limit:
            raise ValueError(
                f"{len(x)} tokens are more than the {'capacity' if most_tokens is None else 'most_tokens'} of {limit}. "
                "Raise the capacity, or pass the largest batch of all ranks as most_tokens."
            )
        return limit

    def _deliver(self, tokens: Tokens, slots: int) -> tuple[Tensor, Tensor, Tensor]:
        """The slots that arrived, and their ids and router weights."""
        with launching_on(self.device):
            if self.has_arena and isinstance(self._transport, OneSided):
                inbox = self._transport.deliver(tokens, slots, self._reserve_rows(tokens.ids))
            else:
                inbox = self._transport.deliver(tokens, slots)
        format = self.format
        return inbox, format.expert_ids(inbox), read_field(inbox, format.msg_size, format.top_k, torch.float32)

    def _reserve_rows(self, ids: Tensor) -> Tensor:
        """Each pair's row in its owner's arena. Within an expert, senders take disjoint ranges in rank order."""
        ranks, count = self._ranks, len(self.expert_map)
        everyone = torch.arange(count, dtype=torch.int32, device=self.device).where(ranks.owners >= 0, -1)
        experts = local_experts(ids, count, everyone)
        mine = sort_by_group(experts, count, 1, ids.numel())
        counts = mine.counts.new_empty(ranks.size, count)
        ranks.all_to_all(counts, mine.counts.view(1, count).repeat(ranks.size, 1))
        starts = self._places * self.rows_per_group + counts[: ranks.rank].sum(0) - mine.row_offsets[:-1]
        rows = mine.order.argsort().view_as(ids) + starts[experts]
        return rows.where(experts >= 0, -1).int()

    def _send_back(self, partial: Tensor, tokens: int) -> Tensor:
        """Each rank's share of this rank's tokens, summed in FP32 and rounded once."""
        returned = torch.empty_like(partial)
        self._ranks.all_to_all(returned, partial)
        return returned.unflatten(0, (self._ranks.size, -1))[:, :tokens].sum(0)
