"""Paged causal attention in plain PyTorch, with grouped heads, a sliding window, sinks and a soft cap."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.attention.backends import cpu_attn

_QUERY_ROWS = 256  # scored at once, which bounds memory on long prompts


class _Builder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in vLLM
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        return common_attn_metadata


class _Attention(cpu_attn.CPUAttentionBackendImpl):
    """The cache is [blocks, kv heads, block size, 2 * head size]."""

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        rows = (slot_mapping >= 0).nonzero()[:, 0]
        slots, size = slot_mapping[rows], kv_cache.shape[2]
        kv_cache[slots // size, :, slots % size] = torch.cat([key[rows], value[rows]], -1)

    def forward(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, kv_cache: Tensor, batch: Any, output: Tensor,
        **_: Any,
    ) -> Tensor:  # fmt: skip
        output.zero_()
        if batch is None:  # a profiling run
            return output
        starts, size = batch.query_start_loc.tolist(), kv_cache.shape[2]
        for request, length in enumerate(batch.seq_lens[: batch.num_reqs].tolist()):
            positions, end = torch.arange(length), starts[request + 1]
            cached = kv_cache[batch.block_table_tensor[request, positions // size].long(), :, positions % size].float()
            for first in range(starts[request], end if length else 0, _QUERY_ROWS):
                last = min(first + _QUERY_ROWS, end)
                age = (torch.arange(first, last) + length - end)[:, None] - positions
                output[first:last] = self._attend(query[first:last].float(), cached, age)
        return output

    def _attend(self, query: Tensor, cached: Tensor, age: Tensor) -> Tensor:
        """`age` is how far each key lies behind each query."""
        keys, values = cached.chunk(2, -1)
        scores = torch.einsum("qhgd,khd->hgqk", query.unflatten(1, (keys.shape[1], -1)), keys) * self.scale
        if self.logits_soft_cap:
            scores = torch.tanh(scores / self.logits_soft_cap) * self.logits_soft_cap
        window = self.sliding_window if self.sliding_window > 0 else len(keys)
        scores.masked_fill_((age < 0) | (age >= window), -torch.inf)
        if self.sinks is not None:
            sinks = self.sinks.float().view(*scores.shape[:2], 1, 1).expand(-1, -1, len(query), 1)
            scores = torch.cat([scores, sinks], -1)
        return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1)[..., : len(keys)], values).flatten(1, 2)


class TorchAttention(cpu_attn.CPUAttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto"]

    @staticmethod
    def get_impl_cls() -> type:
        return _Attention

    @staticmethod
    def get_builder_cls() -> type:
        return _Builder
