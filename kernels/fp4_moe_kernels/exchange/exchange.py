"""`Exchange`: a token travels once to each rank that owns any of its experts, and comes back as one row."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
import triton
from torch import Tensor
from torch.nn.functional import pad

from fp4_moe_kernels.backends.base import local_experts
from fp4_moe_kernels.exchange.messages import check_tokens
from fp4_moe_kernels.exchange.one_sided import OneSided
from fp4_moe_kernels.exchange.ranks import AllToAll, Ranks
from fp4_moe_kernels.exchange.received import Grouping, Received, sort_by_group, unpack_groups
from fp4_moe_kernels.exchange.send import Outgoing
from fp4_moe_kernels.exchange.transport import Collective, Inbox, Transport
from fp4_moe_kernels.experts import Fp4Experts
from fp4_moe_kernels.formats.message import Messages, TokenFormat
from fp4_moe_kernels.formats.spec import round_up
from fp4_moe_kernels.ops.combine import plan_combine
from fp4_moe_kernels.ops.launch import aligned
from fp4_moe_kernels.ops.route import Router, Routing
from fp4_moe_kernels.quantizer import static_multiplier
from fp4_moe_kernels.target import Features, launching_on, target_of, uses_triton


@dataclass(frozen=True)
class _Dispatched:
    """What a dispatch leaves for its combine.

    topk_ids: [tokens, top_k], of the tokens that this rank sent.
    row_of_pair: int32 [slots, top_k], the received row of each pair in the inbox that has its expert here.
    """

    topk_ids: Tensor
    inbox: Inbox
    row_of_pair: Tensor
    num_rows: int
    has_shared_expert: bool


class Exchange:
    """Every rank of `group` makes one with the same arguments, and makes the same calls in the same order.

    capacity: the most tokens that a rank sends in one round.
    owners: the rank of each expert, or -1; by default equal runs in order. A rank numbers its own in order.
    one_sided: write straight into the peers' memory, instead of calling an all-to-all. It needs Triton.
    arena: with `one_sided`, senders also write each expert's interleaved scales for the receiver.
    timeout: seconds that a one-sided exchange waits for its peers before it fails.
    max_padded_rows: the rows that each group has in the CDNA4 layout or the arena; by default, enough.
    all_to_all: takes the place of `torch.distributed.all_to_all_single`, with its first four arguments.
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
        if capacity <= 0:
            raise ValueError(f"An exchange needs a positive capacity, not {capacity}.")
        if arena and not (one_sided and format.scale_layout == "interleaved"):
            raise ValueError('The arena needs one_sided=True and a format with scale_layout="interleaved".')
        self.format = format
        self.capacity = capacity
        self.has_arena = arena
        self.device = torch.empty(0, device=device).device  # `cuda` becomes `cuda:0`, as a tensor names it
        if one_sided and backend == "auto":
            backend = "triton"
        self.use_triton = uses_triton(backend, target_of(self.device, backend))
        if one_sided and not self.use_triton:
            raise ValueError("One-sided dispatch is done by Triton kernels. Use the triton backend.")

        ranks = Ranks(group, num_experts, owners, self.device, all_to_all)
        self._ranks = ranks
        self.num_local = ranks.experts_held[ranks.rank]
        self.expert_map = ranks.local_numbers.where(ranks.owners == ranks.rank, -1)
        self.rows_per_group = _rows_per_group(format, ranks.size * capacity, max_padded_rows)
        self._transport: Transport
        if one_sided:
            arena_rows = max(ranks.experts_held) * self.rows_per_group if arena else 0
            self._transport = OneSided(format, ranks, capacity, arena_rows, timeout)
        else:
            self._transport = Collective(format, ranks, capacity, self.use_triton)
        self._dispatched: _Dispatched | None = None

    def __call__(
        self,
        experts: Fp4Experts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        most_tokens: int | None = None,
        *,
        token_counts: Sequence[int] | None = None,
    ) -> Tensor:
        """The whole layer, where `experts` holds this rank's share. Tensors are as for `Fp4Experts.forward`.

        token_counts: every rank's number of tokens, the same list on all. With it, the host never waits.
            Without it, the ranks first tell each other their numbers; or, while a CUDA graph is being captured,
            each is padded to `most_tokens` or the capacity.
        most_tokens: a limit for the batch of any rank, the same number on all.

        With either, a batch over the capacity goes in several rounds. With neither, it is an error.
        """
        self._check_experts(experts)
        self._check_inputs(x, topk_weights, topk_ids)
        x, topk_weights = experts.move_weights_to_inputs(x.detach(), topk_weights.detach().float())
        if token_counts is None and most_tokens is None:
            counts = self._counts(len(x), token_counts=None, limit=self.capacity, limit_name="capacity")
        else:
            counts = self._counts(len(x), token_counts, limit=most_tokens, limit_name="most_tokens")

        results = []
        for round in range(triton.cdiv(max(counts), self.capacity)):
            first = round * self.capacity
            part = slice(first, first + self.capacity)
            tokens = Outgoing(x[part], topk_ids[part], topk_weights[part], experts.input_scale)
            inbox = self._deliver(tokens, [min(max(count - first, 0), self.capacity) for count in counts])
            messages = Messages(self.format, inbox.slots, x.dtype)
            rows = experts.forward(messages, inbox.topk_weights, inbox.topk_ids, self.expert_map)
            results.append(self._send_back(rows, inbox, tokens.topk_ids))
        if not results:  # no rank has a token
            return torch.empty_like(x)
        return results[0] if len(results) == 1 else torch.cat(results)

    def dispatch(
        self,
        x: Tensor,
        topk_weights: Tensor | None,
        topk_ids: Tensor,
        *,
        global_scale: float | Tensor | None = None,
        shared_expert: bool = False,
        token_counts: Sequence[int] | None = None,
    ) -> Received:
        """Send up to `capacity` tokens, and unpack what arrives by expert. `combine` must come next.

        topk_weights: [tokens, top_k], or None for ones.
        shared_expert: this rank's own tokens come first, as group 0. They are never sent.
        token_counts: as for a call of the exchange itself.
        """
        if shared_expert and self.has_arena:
            raise ValueError("The arena has no rows for a shared expert. Use arena=False.")
        if topk_weights is None:
            topk_weights = torch.ones_like(topk_ids, dtype=torch.float32)
        self._check_inputs(x, topk_weights, topk_ids)
        scale = static_multiplier(self.format.spec, global_scale, self.device)
        counts = self._counts(len(x), token_counts, limit=self.capacity, limit_name="capacity")
        inbox = self._deliver(Outgoing(x.detach(), topk_ids, topk_weights.detach().float(), scale), counts)

        # The result has the same shape whatever arrived, so the inbox is padded with slots that name no expert.
        unused_slots = self._ranks.size * self.capacity - len(inbox.slots)
        origins = pad(self._transport.origins(inbox), (0, unused_slots))
        groups = pad(self._groups_of(inbox, len(x), shared_expert), (0, 0, 0, unused_slots), value=-1)
        grouping = self._sort(groups, origins // self.capacity, shared_expert)
        self._dispatched = _Dispatched(
            topk_ids=topk_ids.clone(),
            inbox=inbox,
            row_of_pair=grouping.row_of_pair()[: len(inbox.slots), : self.format.top_k].contiguous(),
            num_rows=len(grouping.pair_of_row),
            has_shared_expert=shared_expert,
        )
        return unpack_groups(
            self.format,
            inbox.slots,
            grouping,
            token_of_slot=origins % self.capacity,
            rows_per_group=self.rows_per_group,
            arena=self._transport.arena if self.has_arena and isinstance(self._transport, OneSided) else None,
            global_scale=scale,
            dtype=torch.bfloat16 if self.format.prequantized else x.dtype,
            use_triton=self.use_triton,
        )

    def combine(self, rows: Tensor, weighted: bool = True) -> Tensor:
        """Each token's weighted sum [tokens, width], from the experts' 16-bit outputs for the received rows.

        A shared expert's row is added with weight 1. Unless `weighted`, the result is the rows themselves,
        [tokens, top_k, width], and the shared expert's are left where they are.
        """
        dispatched = self._dispatched
        if dispatched is None or rows.ndim != 2 or len(rows) != dispatched.num_rows or rows.itemsize != 2:
            raise ValueError("combine follows dispatch, and takes one BF16 or FP16 row for each row of its result.")
        self._dispatched = None
        inbox = dispatched.inbox
        if weighted and self.use_triton and len(inbox.slots):
            results = self._weighted_sums_triton(rows, dispatched)
        else:
            is_here = local_experts(inbox.topk_ids, self.num_local, self.expert_map)[..., None] >= 0
            results = rows[dispatched.row_of_pair]
            if weighted:
                results = (results * inbox.topk_weights[..., None]).where(is_here, 0).sum(1).to(rows.dtype)
            else:
                results = results.where(is_here, 0)
        total = self._send_back(results, inbox, dispatched.topk_ids)
        if weighted and dispatched.has_shared_expert:
            return total + rows[: len(total)]
        return total

    def _check_experts(self, experts: Fp4Experts) -> None:
        format = self.format
        fits = (
            format.spec == experts.activation_format
            and format.hidden == experts.hidden
            and self.num_local == experts.num_experts
        )
        if not fits or format.prequantized or self.has_arena:
            raise ValueError(
                f"These experts ({experts.extra_repr()}) do not fit an exchange of {format} with "
                f"{self.num_local} experts here. Use experts.token_format(top_k), and no arena."
            )

    def _check_inputs(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> None:
        check_tokens(self.format, x, topk_ids)
        if topk_weights.shape != topk_ids.shape or x.device != self.device or topk_weights.device != self.device:
            raise ValueError(f"topk_weights must be shaped like topk_ids, and all inputs be on {self.device}.")
        if self._dispatched is not None:
            raise RuntimeError("The last dispatch has had no combine. The two must alternate.")

    def _counts(
        self, num_tokens: int, token_counts: Sequence[int] | None, limit: int | None, limit_name: str
    ) -> list[int]:
        """The slots that each rank fills. `limit` may be None only if `token_counts` is given."""
        ranks = self._ranks
        if token_counts is not None:
            counts = [int(count) for count in token_counts]
            if len(counts) != ranks.size or min(counts) < 0 or counts[ranks.rank] < num_tokens:
                raise ValueError(
                    f"token_counts must give the tokens of each of the {ranks.size} ranks, with at least "
                    f"{num_tokens} for rank {ranks.rank}; it is {counts}."
                )
        elif ranks.is_capturing():
            assert limit is not None
            counts = [limit] * ranks.size
        else:
            with launching_on(self.device):
                counts = self._transport.swap_counts(num_tokens)
        largest = max(num_tokens, *counts)
        if limit is not None and largest > limit:
            raise ValueError(
                f"{largest} tokens are more than the {limit_name} of {limit}. Raise it, or call the exchange itself "
                "with token_counts alone, which takes several rounds."
            )
        return counts

    def _deliver(self, tokens: Outgoing, counts: Sequence[int]) -> Inbox:
        with launching_on(self.device):
            if self.has_arena and isinstance(self._transport, OneSided):
                return self._transport.deliver(tokens, counts, self._reserve_arena_rows(tokens.topk_ids))
            return self._transport.deliver(tokens, counts)

    def _send_back(self, rows: Tensor, inbox: Inbox, topk_ids: Tensor) -> Tensor:
        with launching_on(self.device):
            return self._transport.send_back(rows, inbox, topk_ids)

    def _reserve_arena_rows(self, topk_ids: Tensor) -> Tensor:
        """int32 [tokens, top_k]: each pair's row in its owner's arena, or -1.

        Within an expert, senders take disjoint ranges in rank order.
        """
        ranks = self._ranks
        num_experts = len(ranks.owners)
        owned = torch.arange(num_experts, dtype=torch.int32, device=self.device).where(ranks.owners >= 0, -1)
        experts = local_experts(topk_ids, num_experts, expert_map=owned)
        one_sender = experts.new_zeros(len(experts))
        own = sort_by_group(experts, one_sender, num_groups=num_experts, num_senders=1, num_rows=experts.numel())
        rows_of_earlier_ranks = ranks.all_gather(own.counts.flatten())[: ranks.rank].sum(0)
        first_rows = ranks.local_numbers * self.rows_per_group + rows_of_earlier_ranks
        rows = first_rows[experts] + own.row_of_pair() - own.row_offsets[experts]
        return rows.where(experts >= 0, -1).int()

    def _groups_of(self, inbox: Inbox, num_tokens: int, shared_expert: bool) -> Tensor:
        """[slots, choices]: each pair's group, or -1. A shared expert is a last choice of this rank's own tokens."""
        experts = local_experts(inbox.topk_ids, self.num_local, self.expert_map)
        if not shared_expert:
            return experts
        groups = pad((experts + 1).where(experts >= 0, -1), (0, 1), value=-1)
        first_own = sum(inbox.counts[: self._ranks.rank])
        groups[first_own : first_own + num_tokens, -1] = 0
        return groups

    def _sort(self, groups: Tensor, senders: Tensor, shared_expert: bool) -> Grouping:
        num_groups = self.num_local
        num_rows = self._ranks.size * self.capacity * min(self.format.top_k, self.num_local)
        if shared_expert:
            num_groups += 1
            num_rows += self.capacity
        return sort_by_group(groups, senders, num_groups=num_groups, num_senders=self._ranks.size, num_rows=num_rows)

    def _weighted_sums_triton(self, rows: Tensor, dispatched: _Dispatched) -> Tensor:
        """[slots, width]: each slot's weighted sum over its experts on this rank."""
        inbox = dispatched.inbox
        width = rows.shape[1]
        combine = plan_combine(
            Router(self.num_local, len(self.expert_map), self.format.top_k),
            hidden=width,
            width=width,
            split=1,
            tokens=len(inbox.slots),
            dtype=rows.dtype,
            features=Features(),
        )
        routing = Routing(inbox.topk_ids, self.expert_map, row_of_pair=dispatched.row_of_pair)
        with launching_on(self.device):
            return combine(aligned(rows), inbox.topk_weights, routing)


def _rows_per_group(format: TokenFormat, most_rows: int, max_padded_rows: int | None) -> int:
    band = format.layout.band
    rows = max_padded_rows or round_up(most_rows, band)
    if rows % band or rows < most_rows:
        raise ValueError(
            f"One expert can get all {most_rows} tokens, so max_padded_rows must be at least that, "
            f"and a multiple of {band}; it is {max_padded_rows}."
        )
    return rows
