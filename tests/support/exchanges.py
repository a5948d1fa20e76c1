"""What each rank does in the exchange tests. Every rank can work out what the others send."""

import contextlib
import functools
import time
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fp4_moe_kernels import Exchange, Fp4Experts, TokenFormat, pack_messages, unpack_messages
from fp4_moe_kernels.exchange.ranks import Ranks
from support.cases import assert_same_bytes, make_batch, make_weights, poisoned_memory, share_of
from support.pages import run_examples

EXPERTS = 8
TOP_K = 3
HIDDEN = 96
WEIGHTS = make_weights("nvfp4", EXPERTS, HIDDEN, 32, bias=torch.bfloat16)
NVFP4 = TokenFormat("nvfp4", HIDDEN, TOP_K)


class Batch(NamedTuple):
    x: torch.Tensor
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor


class Pair(NamedTuple):
    sender: int
    token: int
    choice: int


def batch_of(rank, counts, routing="mixed", seed=0):
    """Some ids name no expert, and their weights are NaN."""
    x, weights, ids = make_batch(WEIGHTS, counts[rank], TOP_K, seed=100 * seed + rank)
    if routing == "one expert":
        ids = torch.tensor([EXPERTS - 1, -1, -1], dtype=torch.int32).repeat(len(x), 1)
    ids[1::3, 1] = -1
    ids[2::4, 2] = EXPERTS
    return Batch(x, weights.where((ids >= 0) & (ids < EXPERTS), torch.nan), ids)


def experts_of(exchange, activations, **options):
    """This rank's share."""
    held = (exchange.expert_map >= 0).nonzero().flatten().tolist()
    return Fp4Experts(share_of(WEIGHTS, held), activations, **options)


def layer(group, rank, size, activations, counts, routing, exchange_options, call_options):
    """The rank's output, which a second call must repeat to the bit."""
    format = Fp4Experts(WEIGHTS, activations, backend="torch").token_format(TOP_K)
    exchange = Exchange(format, EXPERTS, group=group, **{"capacity": 6, **exchange_options})
    experts = experts_of(exchange, activations, backend=exchange_options.get("backend", "auto"))
    with poisoned_memory():
        first, second = (exchange(experts, *batch_of(rank, counts, routing), **call_options) for _ in range(2))
    assert torch.equal(first, second)
    return first


def weights_on_inputs(group, rank, size):
    exchange = Exchange(TokenFormat("nvfp4", HIDDEN, top_k=1), EXPERTS, 6, group)
    batch = make_batch(WEIGHTS, 3 + rank, top_k=1, seed=rank)
    batch[1].uniform_(0.1, 0.5, generator=torch.Generator().manual_seed(0))
    got = exchange(experts_of(exchange, "nvfp4", weights_inputs=True), *batch)
    return torch.equal(got, Fp4Experts(WEIGHTS, "nvfp4", weights_inputs=True)(*batch))


def check_round(exchange, rank, size, counts, routing="mixed", seed=0, shared=False, weighted=True, known=False):
    """One dispatch against a plain list of what should arrive, then a combine of rows that tell their expert.

    known: the ranks are given each other's counts.
    """
    format = exchange.format
    num_local = EXPERTS // size
    batches = [batch_of(sender, counts, routing, seed) for sender in range(size)]
    messages = [pack_messages(format, batch.x, batch.topk_ids) for batch in batches]
    groups = []
    factors = []
    if shared:
        groups.append([Pair(rank, token, choice=-1) for token in range(counts[rank])])
        factors.append(10)
    for expert in range(rank * num_local, (rank + 1) * num_local):
        chosen = [(batch.topk_ids == expert).nonzero().tolist() for batch in batches]
        groups.append([Pair(sender, token, choice) for sender in range(size) for token, choice in chosen[sender]])
        factors.append(1 + expert)

    with poisoned_memory():
        got = exchange.dispatch(*batches[rank], shared_expert=shared, token_counts=counts[:size] if known else None)
    assert got.expert_ids.tolist() == list(range(len(groups)))
    assert got.row_offsets.diff().tolist() == [len(pairs) for pairs in groups]
    senders = [[pair.sender for pair in pairs] for pairs in groups]
    assert got.counts.tolist() == [[each.count(sender) for sender in range(size)] for each in senders]
    assert len(got.src_info) == exchange.capacity * (size * min(TOP_K, num_local) + shared)
    want_sources = [[pair.token, pair.choice] for pairs in groups for pair in pairs]
    assert got.src_info[: got.row_offsets[-1]].tolist() == want_sources
    row_major = TokenFormat(format.format, HIDDEN, TOP_K)
    outputs = torch.full((len(got.src_info), HIDDEN), torch.nan, dtype=torch.bfloat16)
    for index, pairs in enumerate(groups):
        sources = torch.cat([messages[0][:0], *(messages[pair.sender][pair.token][None] for pair in pairs)])
        assert_same_bytes(got.group(index), unpack_messages(row_major, sources, dtype=torch.bfloat16))
        outputs[got.row_offsets[index] : got.row_offsets[index + 1]] = got.group(index).dequantize() * factors[index]

    _, weights, ids = batches[rank]
    has_expert = (ids >= 0) & (ids < EXPERTS)
    decoded = unpack_messages(format, messages[rank], dtype=torch.bfloat16).dequantize()
    rows = (decoded[:, None] * (1 + ids).where(has_expert, 0)[..., None]).bfloat16()
    if not weighted:
        assert torch.equal(exchange.combine(outputs, weighted=False), rows)
        return
    want = (rows * weights.where(has_expert, 0)[..., None]).sum(1)
    if shared:
        want += 10 * decoded
    torch.testing.assert_close(exchange.combine(outputs).float(), want, rtol=0.012, atol=1e-6)


def rounds(group, rank, size, format, options, cases):
    exchange = Exchange(format, EXPERTS, 5, group, **options)
    for seed, case in enumerate(cases):
        time.sleep(0.01 * ((seed + rank) % 3))  # the ranks drift apart
        check_round(exchange, rank, size, seed=seed, **case)
    return len(cases)


@contextlib.contextmanager
def as_if_capturing():
    """Whatever would move a value between the host and a GPU raises."""
    refusal = {"side_effect": AssertionError("a CUDA graph could not capture this")}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Ranks, "is_capturing", return_value=True))
        stack.enter_context(mock.patch.object(torch, "tensor", **refusal))
        for name in ("tolist", "item", "nonzero", "__bool__", "__int__", "__index__"):
            stack.enter_context(mock.patch.object(torch.Tensor, name, **refusal))
        yield


def captured(group, rank, size, counts, one_sided, call_options):
    """Whether each form gives the same bytes while it is captured as when it is not."""
    exchange = Exchange(NVFP4, EXPERTS, 5, group, backend="triton", one_sided=one_sided)
    experts = experts_of(exchange, "nvfp4")
    batch = batch_of(rank, counts)

    def both_forms():
        whole = exchange(experts, *batch, **call_options)
        received = exchange.dispatch(*batch, shared_expert=True, token_counts=call_options.get("token_counts"))
        rows = received.rows.data.bfloat16()
        return torch.cat([whole, exchange.combine(rows)], dim=1)

    want = both_forms()
    with as_if_capturing():
        got = both_forms()
    return torch.equal(got, want)


def silent_peer(group, rank, size):
    """Before the counts, before the tokens and before the results."""
    batch = batch_of(0, [2])
    exchanges = [Exchange(NVFP4, EXPERTS, 5, group, one_sided=True, timeout=0.3) for _ in range(2)]
    patient = Exchange(NVFP4, EXPERTS, 5, group, one_sided=True)
    received = patient.dispatch(*batch)
    patient._transport.timeout = 0.3
    calls = (
        lambda: exchanges[0].dispatch(*batch),
        lambda: exchanges[1].dispatch(*batch, token_counts=[2, 2]),
        lambda: patient.combine(received.rows.data.bfloat16()),
    )
    if rank == 0:
        for call in calls:
            with pytest.raises(RuntimeError, match="did not signal"):
                call()
    dist.barrier(group)
    return True


def other_counts(group, rank, size):
    exchange = Exchange(NVFP4, EXPERTS, 5, group, one_sided=True)
    with pytest.raises(RuntimeError, match="other token counts"):
        exchange.dispatch(*batch_of(0, [2]), token_counts=[2, 2 + rank])
    return True


def misuse(group, rank, size):
    make = functools.partial(Exchange, NVFP4, group=group)
    exchange = make(EXPERTS, 2)
    experts = experts_of(exchange, "nvfp4")
    too_many_on_one = batch_of(rank, [3, 1])
    one = batch_of(0, [1])
    for call, message in (
        (lambda: exchange.dispatch(*too_many_on_one), "3 tokens are more than the capacity of 2"),
        (lambda: exchange.dispatch(*too_many_on_one, token_counts=[3, 1]), "more than the capacity"),
        (lambda: exchange(experts, *too_many_on_one), "more than the capacity"),
        (lambda: exchange(experts, *too_many_on_one, 2), "more than the most_tokens of 2"),
        (lambda: exchange(experts, *one, token_counts=[1]), "each of the 2 ranks"),
        (lambda: exchange(experts, *one, token_counts=[0, 0]), f"at least 1 for rank {rank}"),
        (lambda: exchange(experts, *one, token_counts=[1, -1]), "token_counts must"),
        (lambda: exchange.combine(torch.ones(8, HIDDEN).bfloat16()), "follows dispatch"),
        (lambda: exchange(experts_of(exchange, "fp8"), *one), "token_format"),
        (lambda: make(7, 2), "do not divide"),
        (lambda: make(EXPERTS, 0), "positive capacity"),
        (lambda: make(EXPERTS, 2, owners=[0] * EXPERTS), "at least one on every rank"),
        (lambda: make(EXPERTS, 2, arena=True), "one_sided"),
        (lambda: make(EXPERTS, 200, max_padded_rows=128), "all 400 tokens"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    exchange.dispatch(*one)
    with pytest.raises(RuntimeError, match="alternate"):
        exchange.dispatch(*one)
    return True


def python_page(group, rank, size):
    """The length of the examples' last result. These ranks have their process group already."""
    with mock.patch.object(dist, "init_process_group"):
        return len(run_examples("python.md", "ExpertWeights", "Fp4Experts", "Exchange")["y"])
