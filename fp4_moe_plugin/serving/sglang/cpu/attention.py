"""`paged_attention` as one of SGLang's attention backends. Its cache is read as blocks of one token."""

from typing import Any

import torch
from sglang.srt.layers.attention.torch_native_backend import KVWriteLoc, TorchNativeAttnBackend
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, AttnForwardMethod
from torch import Tensor
from torch.nn import functional

from fp4_moe_kernels.backends.cpu import dense
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.serving.cpu.decode_attention import Cache, Settings
from fp4_moe_plugin.serving.cpu.paged_attention import Step, attend, compile_attention
from fp4_moe_plugin.serving.sglang.cpu.torch_platform import ATTENTION


def start(runner: Any) -> "TorchAttention":
    """The backend for a `ModelRunner`. Its linear layers get the plugin's kernel too, and both are compiled."""
    chunk = runner.model_config.attention_chunk_size
    if chunk and runner.model_config.context_len > chunk:
        raise InputError(f"On a CPU this model's attention holds only up to {chunk} tokens. Give --context-length.")
    AttentionBackendRegistry.register(ATTENTION, lambda *_: AttnForwardMethod.MLA)  # the form that reads the cache
    UnquantizedLinearMethod.apply = lambda self, layer, x, bias=None: dense.linear(x, layer.weight, bias)
    row = torch.zeros(1, 16, dtype=torch.bfloat16)
    dense.linear(row, row)
    compile_attention()
    return TorchAttention(runner)


class TorchAttention(TorchNativeAttnBackend):
    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        lengths = forward_batch.seq_lens
        if not len(lengths):
            return
        new_tokens = (
            forward_batch.extend_seq_lens if forward_batch.forward_mode.is_extend() else torch.ones_like(lengths)
        )
        slots = self.req_to_token_pool.req_to_token[forward_batch.req_pool_indices, : lengths.max()]
        self._step = Step.of(functional.pad(new_tokens.cumsum(0), (1, 0)), lengths, block_tables=slots)

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """q: [tokens, heads * head size], and likewise k, v and the result. `layer` is a `RadixAttention`."""
        if layer.is_cross_attention or layer.attn_type != AttentionType.DECODER:
            raise InputError("On a CPU, fp4_moe has only causal attention. Serve this model on a GPU.")
        if save_kv_cache and k is not None and v is not None:
            self.kv_layers.layer(layer.layer_id).store(layer, KVWriteLoc(forward_batch.out_cache_loc), k, v)
        stored = self.kv_layers.read(layer.layer_id)
        cache = Cache(keys=stored.key().unsqueeze(2), values=stored.value().unsqueeze(2))
        behind = layer.sliding_window_size  # SGLang does not count the query's own token
        window = behind + 1 if behind is not None and behind >= 0 else 0
        settings = Settings(scale=float(layer.scaling), window=window, soft_cap=float(layer.logit_cap or 0))
        query = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        out = q.new_zeros(len(query), layer.tp_q_head_num, layer.v_head_dim)
        attend(query, cache, sinks, self._step, settings, out)
        return out.flatten(1)

    forward_decode = forward_extend
