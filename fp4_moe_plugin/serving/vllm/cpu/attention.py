"""`paged_attention` as one of vLLM's attention backends."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.attention.backends import cpu_attn

from fp4_moe_plugin.serving.cpu.decode_attention import Cache, Settings
from fp4_moe_plugin.serving.cpu.paged_attention import Step, attend


class _Builder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in vLLM
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        batch = common_attn_metadata
        return Step.of(batch.query_start_loc, batch.seq_lens[: batch.num_reqs], batch.block_table_tensor)


class _Attention(cpu_attn.CPUAttentionBackendImpl):
    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        """key, value: [tokens, kv heads, head size]. slot_mapping: each token's slot in the cache, or -1 for none."""
        slots = slot_mapping.numpy()
        tokens = np.flatnonzero(slots >= 0)
        blocks, offsets = np.divmod(slots[tokens], kv_cache.shape[2])
        # As bytes, since NumPy has no BF16. Its indexing costs less than PyTorch's.
        entries = torch.cat([key, value], -1).view(torch.uint8).numpy()
        kv_cache.view(torch.uint8).numpy()[blocks, :, offsets] = entries[tokens]

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        step: Step | None,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        output.zero_()
        if step is not None:  # else a profiling run
            settings = Settings(
                scale=float(self.scale), window=max(self.sliding_window, 0), soft_cap=float(self.logits_soft_cap or 0)
            )
            attend(query, Cache(*kv_cache.chunk(2, -1)), self.sinks, step, settings, output)
        return output


class TorchAttention(cpu_attn.CPUAttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "bfloat16", "float16"]

    @staticmethod
    def get_impl_cls() -> type:
        return _Attention

    @staticmethod
    def get_builder_cls() -> type:
        return _Builder
