"""Attention for requests of one new token each, compiled. It reads the paged cache in place."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fp4_moe_kernels.backends.cpu.activation import exp, tanh
from fp4_moe_kernels.backends.cpu.compiler import entry, inlined, outlined
from fp4_moe_kernels.backends.cpu.floats import TYPE_NUMBERS, load_typed, store_typed
from fp4_moe_kernels.backends.cpu.team import (
    GOVERNOR,
    Progress,
    new_progress,
    run_in_team,
    seconds_worked,
    share_out,
    thread_number,
)
from fp4_moe_kernels.backends.cpu.vectors import (
    LANES,
    floats,
    load_floats,
    load_one_float,
    multiply_add,
    store_floats,
    total_of,
)


class Settings(NamedTuple):
    """window: how many tokens a query sees, or 0 for all. soft_cap: of the scores, or 0 for none."""

    scale: float
    window: int
    soft_cap: float


class Cache(NamedTuple):
    """One layer's. Each is [blocks, kv heads, block size, head size], and may be a view."""

    keys: Tensor
    values: Tensor


class Requests(NamedTuple):
    """tokens: int64 [requests], each one's place in the batch. lengths: likewise, with the new token.

    block_tables: int32 [requests, blocks].
    """

    tokens: np.ndarray
    lengths: np.ndarray
    block_tables: np.ndarray


class _Tensors(NamedTuple):
    """Addresses, with strides in elements. `sinks` is the address of FP32 [heads], or 0 for none."""

    type_number: int
    query: int
    query_stride: int
    out: int
    out_stride: int
    sinks: int
    keys: int
    values: int
    block_stride: int
    head_stride: int
    slot_stride: int
    block_size: int
    kv_heads: int
    heads_per_kv_head: int
    head_size: int


def can_attend(query: Tensor, cache: Cache, out: Tensor) -> bool:
    """Whether `attend` takes these: one type, a token's heads contiguous, and a head of whole vectors."""
    head_size = query.shape[2]
    is_contiguous = query.stride()[1:] == out.stride()[1:] == (head_size, 1) and cache.keys.stride(3) == 1
    are_alike = cache.keys.stride() == cache.values.stride()
    has_one_type = query.dtype == cache.keys.dtype == cache.values.dtype == out.dtype
    return is_contiguous and are_alike and has_one_type and head_size % LANES == 0


def attend(
    query: Tensor, cache: Cache, sinks: Tensor | None, requests: Requests, settings: Settings, out: Tensor
) -> None:
    """query, out: [tokens, heads, head size]. sinks: [heads]."""
    _, heads, head_size = query.shape
    _, kv_heads, block_size, _ = cache.keys.shape
    block_stride, head_stride, slot_stride, _ = cache.keys.stride()
    sinks = None if sinks is None else sinks.float().contiguous()
    tensors = _Tensors(
        type_number=TYPE_NUMBERS[query.dtype],
        query=query.data_ptr(),
        query_stride=query.stride(0),
        out=out.data_ptr(),
        out_stride=out.stride(0),
        sinks=0 if sinks is None else sinks.data_ptr(),
        keys=cache.keys.data_ptr(),
        values=cache.values.data_ptr(),
        block_stride=block_stride,
        head_stride=head_stride,
        slot_stride=slot_stride,
        block_size=block_size,
        kv_heads=kv_heads,
        heads_per_kv_head=heads // kv_heads,
        head_size=head_size,
    )
    longest = max(requests.lengths.tolist())
    assert longest <= requests.block_tables.shape[1] * block_size
    scratch = np.empty((torch.get_num_threads(), head_size + longest + 2 * LANES), dtype=np.float32)
    GOVERNOR.run(_attend, tensors, requests, settings, scratch)


_Job = tuple[_Tensors, Requests, Settings, np.ndarray, Progress]


@entry
def _attend(tensors: _Tensors, requests: Requests, settings: Settings, scratch: np.ndarray, threads: int) -> float:
    progress = new_progress()
    run_in_team(_work, (tensors, requests, settings, scratch, progress), threads)
    return seconds_worked(progress)


@outlined
def _work(job: _Job) -> None:
    tensors, requests, _, _, progress = job
    num_items = len(requests.tokens) * tensors.kv_heads
    share_out(_attend_items, job, num_items, num_items, progress)


@inlined
def _attend_items(job: _Job, items: range) -> None:
    """An item is one kv head of one request."""
    tensors, requests, settings, scratch, _ = job
    for item in items:
        request, kv_head = divmod(item, tensors.kv_heads)
        for head in range(kv_head * tensors.heads_per_kv_head, (kv_head + 1) * tensors.heads_per_kv_head):
            _attend_head(tensors, requests, settings, request, head, scratch[thread_number()])


@inlined
def _attend_head(
    tensors: _Tensors, requests: Requests, settings: Settings, request: int, head: int, scratch: np.ndarray
) -> None:
    """One head of one request's new token. scratch: FP32, with room for a head and then for a score a position."""
    size = tensors.head_size
    type_number = tensors.type_number
    end = requests.lengths[request]
    first = max(0, end - settings.window) if settings.window else 0
    blocks = requests.block_tables[request]
    row = scratch[:size]  # the query, and later the sum of the values
    scores = scratch[size:]

    query = requests.tokens[request] * tensors.query_stride + head * size
    for column in range(0, size, LANES):
        store_floats(row, column, load_typed(tensors.query, query + column, type_number) * settings.scale)
    for position in range(first, end):
        key = _offset(tensors, blocks, head, position)
        products = floats(0)
        for column in range(0, size, LANES):
            products = multiply_add(
                load_typed(tensors.keys, key + column, type_number), load_floats(row, column), products
            )
        scores[position - first] = total_of(products)

    total = _exponentiate(tensors, settings.soft_cap, head, scores, end - first)

    row[:] = 0
    for position in range(first, end):
        value = _offset(tensors, blocks, head, position)
        weight = load_one_float(scores, position - first)
        for column in range(0, size, LANES):
            values = load_typed(tensors.values, value + column, type_number)
            store_floats(row, column, multiply_add(values, weight, load_floats(row, column)))
    out = requests.tokens[request] * tensors.out_stride + head * size
    for column in range(0, size, LANES):
        store_typed(tensors.out, out + column, load_floats(row, column) / total, type_number)


@inlined
def _offset(tensors: _Tensors, blocks: np.ndarray, head: int, position: int) -> int:
    """Where this position's key begins among the keys, and its value among the values."""
    block, slot = divmod(np.uint32(position), np.uint32(tensors.block_size))
    kv_head = head // tensors.heads_per_kv_head
    return blocks[block] * tensors.block_stride + kv_head * tensors.head_stride + slot * tensors.slot_stride


@inlined
def _exponentiate(tensors: _Tensors, soft_cap: float, head: int, scores: np.ndarray, count: int) -> float:
    """Turn `count` scores into softmax's numerators, and return its denominator. A sink is a score with no value."""
    if soft_cap:
        for start in range(0, count, LANES):
            store_floats(scores, start, soft_cap * tanh(load_floats(scores, start) / soft_cap))
    store_floats(scores, count, load_one_float(tensors.sinks, 4 * head) if tensors.sinks else floats(-math.inf))
    store_floats(scores, count + 1, floats(-math.inf))
    largest = scores[count]
    for score in scores[:count]:
        largest = max(largest, score)
    total = floats(0)
    for start in range(0, count + 1, LANES):
        weights = exp(load_floats(scores, start) - largest)
        store_floats(scores, start, weights)
        total = total + weights
    return total_of(total)
