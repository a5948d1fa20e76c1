"""Counting the bytes that leave a rank, from the collectives that it calls and the stores that its kernels make."""

import contextlib
import functools
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
from triton.runtime.interpreter import interpreter_builder

from fp4_moe_kernels import Exchange, Fp4Experts
from support import oracle
from support.cases import make_weights, poisoned_memory

LOCAL_EXPERTS = 32


@dataclass
class Sent:
    """out: before the rank's experts ran. back: after. signals: the one-sided form's flags, both ways."""

    out: int = 0
    back: int = 0
    signals: int = 0

    @property
    def total(self):
        return self.out + self.back + self.signals


class Meter:
    """While it is active, `sent` grows by every byte that this rank addresses to another."""

    def __init__(self, rank, size):
        self.rank = rank
        self.size = size
        self.sent = Sent()
        self.is_returning = False
        self.mapped = []  # each shared buffer, as one tensor for every rank in turn

    def add(self, count):
        if self.is_returning:
            self.sent.back += count
        else:
            self.sent.out += count

    def to_peers(self, pointers, values, mask):
        addresses = pointers.data[mask.data.astype(bool)]
        peers = [buffer for index, buffer in enumerate(self.mapped) if index % self.size != self.rank]
        hits = sum(((addresses >= b.data_ptr()) & (addresses < b.data_ptr() + b.nbytes)).sum() for b in peers)
        return int(hits) * values.data.itemsize

    def on_all_to_all(self, _result, _output, source, _output_sizes, sizes, **_options):
        self.add((sum(sizes) - sizes[self.rank]) * source.shape[1:].numel() * source.itemsize)

    def on_store(self, _result, pointers, values, mask, *_options):
        self.add(self.to_peers(pointers, values, mask))

    def on_atomic(self, _result, _operation, pointers, values, mask, *_options):
        self.sent.signals += self.to_peers(pointers, values, mask)

    def on_experts(self, *_arguments):
        self.is_returning = True

    @contextlib.contextmanager
    def active(self):
        with (
            watching(dist, "all_to_all_single", self.on_all_to_all),
            watching(torch, "from_file", lambda buffer, *_, **__: self.mapped.append(buffer)),
            watching(interpreter_builder, "create_masked_store", self.on_store),
            watching(interpreter_builder, "create_atomic_rmw", self.on_atomic),
            watching(Fp4Experts, "forward", self.on_experts),
        ):
            yield self


def watching(owner, name, observer):
    """After each call of the real function, `observer(result, *arguments)` is called."""
    real = getattr(owner, name)

    def call(*arguments, **options):
        result = real(*arguments, **options)
        observer(result, *arguments, **options)
        return result

    return mock.patch.object(owner, name, call)


def routing_of(rank, count, top_k, size):
    """Even routing: each token chooses distinct experts at random."""
    generator = torch.Generator().manual_seed(rank)
    scores, ids = torch.rand(count, size * LOCAL_EXPERTS, generator=generator).topk(top_k)
    return scores.softmax(1), ids.int()


@functools.cache
def _experts(activations, hidden):
    """Every rank holds the same weights, so any of them can also work out the whole layer."""
    return Fp4Experts(make_weights("nvfp4", LOCAL_EXPERTS, hidden, 16), activations, backend="torch")


def bytes_of_a_layer(group, rank, size, activations, hidden, top_k, counts, one_sided, options):
    """What this rank sends for one call of an exchange, whose result is checked too."""
    experts = _experts(activations, hidden)
    x = torch.randn(counts[rank], hidden, generator=torch.Generator().manual_seed(rank)).bfloat16()
    weights, ids = routing_of(rank, counts[rank], top_k, size)
    with Meter(rank, size).active() as meter, poisoned_memory():
        exchange = Exchange(experts.token_format(top_k), size * LOCAL_EXPERTS, 64, group, one_sided=one_sided)
        got = exchange(experts, x, weights, ids, **options)
    oracle.assert_rows_close(got, experts(x, weights, ids % LOCAL_EXPERTS), 0.008)
    return meter.sent


def bytes_of_an_unweighted_combine(group, rank, size, hidden, top_k, counts):
    x = torch.ones(counts[rank], hidden, dtype=torch.bfloat16)
    with Meter(rank, size).active() as meter:
        format = _experts("bf16", hidden).token_format(top_k)
        exchange = Exchange(format, size * LOCAL_EXPERTS, max(counts), group, one_sided=True)
        received = exchange.dispatch(x, *routing_of(rank, counts[rank], top_k, size))
        meter.is_returning = True
        assert exchange.combine(received.rows.data, weighted=False).eq(1).all()
    return meter.sent
