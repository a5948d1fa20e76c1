"""What each rank does in the exchange tests. Every rank can work out what the others send."""

import functools
import time

import pytest
import torch
import torch.distributed as dist

from fp4_moe_kernels import Exchange, Fp4Experts, TokenFormat, pack_messages, unpack_messages
from support.cases import assert_same_bytes, make_batch, make_weights, poisoned_memory, share_of

EXPERTS, TOP_K, HIDDEN = 8, 3, 96
WEIGHTS = make_weights("nvfp4", EXPERTS, HIDDEN, 32, bias=torch.bfloat16)


def batch_of(rank, counts, routing="mixed", seed=0):
    x, gates, ids = make_batch(WEIGHTS, counts[rank], TOP_K, seed=100 * seed + rank)
    if routing == "one expert":
        ids = torch.tensor([EXPERTS - 1, -1, -1], dtype=torch.int32).repeat(len(x), 1)
    ids[1::3, 1], ids[2::4, 2] = -1, EXPERTS
    return x, gates.where((ids >= 0) & (ids < EXPERTS), torch.nan), ids


def layer(group, rank, size, activations, counts, routing, options):
    """The rank's output, and the bytes that it gave to the all-to-all."""
    options, sent = dict(options), []
    most, owners = options.pop("most_tokens", None), options.get("owners")
    mine = [e for e in range(EXPERTS) if (owners[e] if owners else e * size // EXPERTS) == rank]
    experts = Fp4Experts(share_of(WEIGHTS, mine), activations, backend=options.get("backend", "auto"))

    def all_to_all(output, source):
        sent.append(source.nbytes)
        dist.all_to_all_single(output, source, group=group)

    exchange = Exchange(
        experts.token_format(TOP_K), EXPERTS, options.pop("capacity", 6), group, all_to_all=all_to_all, **options
    )
    with poisoned_memory():
        return exchange(experts, *batch_of(rank, counts, routing), most), sent


def check_round(exchange, rank, size, counts, routing="mixed", seed=0, shared=False, weighted=True):
    """One dispatch against a plain list of what should arrive, then a combine of rows that tell their expert."""
    format, local = exchange.format, EXPERTS // size
    batches = [batch_of(sender, counts, routing, seed) for sender in range(size)]
    messages = [pack_messages(format, x, ids) for x, _, ids in batches]
    with poisoned_memory():
        got = exchange.dispatch(*batches[rank], shared_expert=shared)
    groups = [[(rank, token, -1) for token in range(counts[rank])]] * shared
    for expert in range(rank * local, (rank + 1) * local):
        groups.append([(s, *pair) for s in range(size) for pair in (batches[s][2] == expert).nonzero().tolist()])
    assert got.expert_ids.tolist() == list(range(local + shared))
    assert got.row_offsets.diff().tolist() == [len(group) for group in groups]
    assert got.counts.tolist() == [[sum(row[0] == s for row in group) for s in range(size)] for group in groups]
    assert len(got.src_info) == exchange.capacity * (size * min(TOP_K, local) + shared)
    assert got.src_info[: got.row_offsets[-1]].tolist() == [list(row[1:]) for group in groups for row in group]
    plain = TokenFormat(format.format, HIDDEN, TOP_K)
    outputs = torch.full((len(got.src_info), HIDDEN), torch.nan, dtype=torch.bfloat16)
    for index, group in enumerate(groups):
        sources = torch.cat([messages[0][:0], *(messages[sender][token][None] for sender, token, _ in group)])
        assert_same_bytes(got.group(index), unpack_messages(plain, sources, dtype=torch.bfloat16))
        factor = 10 if shared and index == 0 else 1 + rank * local + index - shared
        outputs[got.row_offsets[index] : got.row_offsets[index + 1]] = got.group(index).dequantize() * factor

    _, gates, ids = batches[rank]
    known, decoded = (
        (ids >= 0) & (ids < EXPERTS),
        unpack_messages(format, messages[rank], dtype=torch.bfloat16).dequantize(),
    )
    rows = (decoded[:, None] * ((1 + ids) * known)[..., None]).bfloat16()
    if weighted:
        want = (rows * gates.where(known, 0)[..., None]).sum(1) + 10 * shared * decoded
        torch.testing.assert_close(exchange.combine(outputs).float(), want, rtol=0.012, atol=1e-6)
    else:
        assert torch.equal(exchange.combine(outputs, weighted=False), rows)


def rounds(group, rank, size, format, options, cases):
    exchange = Exchange(format, EXPERTS, 5, group, **options)
    for seed, case in enumerate(cases):
        time.sleep(0.01 * ((seed + rank) % 3))  # the ranks drift apart
        check_round(exchange, rank, size, seed=seed, **case)
    return len(cases)


def silent_peer(group, rank, size):
    exchange = Exchange(TokenFormat("nvfp4", HIDDEN, TOP_K), EXPERTS, 5, group, one_sided=True, timeout=0.3)
    if rank == 0:
        with pytest.raises(RuntimeError, match="did not signal"):
            exchange.dispatch(*batch_of(0, [2]))
    dist.barrier(group)
    return True


def misuse(group, rank, size):
    make = functools.partial(Exchange, TokenFormat("nvfp4", HIDDEN, TOP_K), group=group)
    exchange = make(EXPERTS, 2)
    for call, message in (
        (lambda: exchange.dispatch(*batch_of(0, [3])), "3 tokens are more than the capacity of 2"),
        (lambda: exchange.combine(torch.ones(8, HIDDEN).bfloat16()), "follows dispatch"),
        (lambda: exchange(Fp4Experts(share_of(WEIGHTS, range(4)), "fp8"), *batch_of(0, [1])), "token_format"),
        (lambda: make(7, 2), "do not divide"),
        (lambda: make(EXPERTS, 2, arena=True), "one_sided"),
        (lambda: make(EXPERTS, 200, max_padded_rows=128), "all 400 tokens"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    exchange.dispatch(*batch_of(rank, [1, 1]))
    with pytest.raises(RuntimeError, match="alternate"):
        exchange.dispatch(*batch_of(rank, [1, 1]))
    return True
