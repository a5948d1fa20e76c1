"""Paged causal attention on a CPU, with grouped heads, a sliding window, sinks and a soft cap."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fp4_moe_plugin.serving.cpu import decode_attention
from fp4_moe_plugin.serving.cpu.decode_attention import Cache, Requests, Settings

_QUERY_ROWS = 128  # scored at once, against only the keys that they can see


@dataclass(frozen=True)
class Step:
    """One batch, for all layers. Request i has the tokens from starts[i] to starts[i + 1], and lengths[i] in all."""

    starts: list[int]
    lengths: list[int]
    block_tables: Tensor
    decoding: Requests  # those with one new token
    prompting: list[int]  # the numbers of those with more

    @classmethod
    def of(cls, query_start_loc: Tensor, seq_lens: Tensor, block_tables: Tensor) -> "Step":
        """From integers [requests + 1], [requests] and [requests, blocks]. Padding has length 0."""
        lengths = seq_lens.numpy().astype(np.int64)
        starts = query_start_loc.numpy()[: len(lengths) + 1].astype(np.int64)
        new_tokens = np.where(lengths > 0, np.diff(starts), 0)
        single = np.flatnonzero(new_tokens == 1)
        return cls(
            starts=starts.tolist(),
            lengths=lengths.tolist(),
            block_tables=block_tables,
            decoding=Requests(
                tokens=starts[single], lengths=lengths[single], block_tables=block_tables.numpy()[single]
            ),
            prompting=np.flatnonzero(new_tokens > 1).tolist(),
        )


def attend(query: Tensor, cache: Cache, sinks: Tensor | None, step: Step, settings: Settings, out: Tensor) -> None:
    """query, out: [tokens, heads, head size]. sinks: [heads]."""
    remaining = step.prompting
    if not decode_attention.can_attend(query, cache, out):
        remaining = [request for request, length in enumerate(step.lengths) if length]
    elif len(step.decoding.tokens):
        decode_attention.attend(query, cache, sinks, step.decoding, settings, out)
    for request in remaining:
        tokens = slice(step.starts[request], step.starts[request + 1])
        blocks = step.block_tables[request]
        _attend_request(query[tokens], cache, blocks, step.lengths[request], sinks, settings, out[tokens])


def compile_attention() -> None:
    """One token through the compiled kernel, so that no request waits for it to compile."""
    token = torch.zeros(1, 1, 16, dtype=torch.bfloat16)
    step = Step.of(
        query_start_loc=torch.arange(2),
        seq_lens=torch.ones(1, dtype=torch.int32),
        block_tables=torch.zeros(1, 1, dtype=torch.int32),
    )
    settings = Settings(scale=1.0, window=0, soft_cap=0.0)
    attend(token, Cache(token[None], token[None]), sinks=None, step=step, settings=settings, out=token.clone())


def _attend_request(
    query: Tensor, cache: Cache, blocks: Tensor, length: int, sinks: Tensor | None, settings: Settings, out: Tensor
) -> None:
    """As `attend`, in PyTorch, for the last of one request's `length` tokens. blocks: its row of the block table."""
    window = settings.window or length
    first_query = length - len(query)
    first_key = max(0, first_query - window + 1)
    positions = torch.arange(first_key, length)
    block_size = cache.keys.shape[2]
    own_blocks = blocks[positions // block_size].long()
    slots = positions % block_size
    keys = cache.keys[own_blocks, :, slots].transpose(0, 1).float().contiguous()
    values = cache.values[own_blocks, :, slots].transpose(0, 1).float().contiguous()
    for start in range(0, len(query), _QUERY_ROWS):
        rows = slice(start, start + _QUERY_ROWS)
        first_row = first_query - first_key + start  # as an index into the keys
        own_positions = positions[first_row : first_row + _QUERY_ROWS]
        seen = slice(max(0, first_row - window + 1), first_row + len(own_positions))
        age = own_positions[:, None] - positions[seen]
        visible = (age >= 0) & (age < window)
        heads = query[rows].transpose(0, 1).float()
        out[rows] = _weigh_values(heads, keys[:, seen], values[:, seen], visible, sinks, settings).transpose(0, 1)


def _weigh_values(
    query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, sinks: Tensor | None, settings: Settings
) -> Tensor:
    """query, keys, values and the result: FP32 [heads, tokens, head size]. visible: bool [queries, keys]."""
    if sinks is None and not settings.soft_cap:
        return functional.scaled_dot_product_attention(
            query[None], keys[None], values[None], attn_mask=visible, scale=settings.scale, enable_gqa=True
        )[0]
    # [kv heads, query heads of each, queries, keys]
    scores = (query * settings.scale).unflatten(0, (len(keys), -1)) @ keys[:, None].mT
    if settings.soft_cap:
        scores = torch.tanh(scores / settings.soft_cap) * settings.soft_cap
    scores.masked_fill_(~visible, -torch.inf)
    if sinks is not None:  # a sink is one more score, which has no value
        sink_scores = sinks.float().view(len(keys), -1, 1, 1).expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sink_scores], -1)
    weights = scores.softmax(-1)[..., : keys.shape[1]]
    return (weights @ values[:, None]).flatten(0, 1)
