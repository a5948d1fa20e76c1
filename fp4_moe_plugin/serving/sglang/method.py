"""The SGLang methods for one layer's routed experts. `layer` is its `FusedMoE`, `moe_config` a `MoeRunnerConfig`."""

from dataclasses import replace
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.topk import TopKOutputChecker
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.runtime_context import get_exec, get_model, get_parallel, get_schedule
from torch import Tensor

from fp4_moe_kernels import Usage
from fp4_moe_kernels.experts import check_sizes
from fp4_moe_plugin.checkpoint.config import Declaration
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.checkpoint.layout import LayerLayout
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.loading.builder import LayerSettings
from fp4_moe_plugin.loading.options import Options
from fp4_moe_plugin.loading.served import ServedLayer
from fp4_moe_plugin.loading.share import Share
from fp4_moe_plugin.serving.cpu.dense_experts import FusedExperts, run_fused
from fp4_moe_plugin.serving.sglang.conventions import activation_of, routing_factor
from fp4_moe_plugin.serving.sglang.log import info_once


class RoutedMethod:
    """What the plugin's methods share. With no `runner`, SGLang passes them this rank's own expert ids, or -1."""

    factor: float  # of the router's weights

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self.moe_runner_config = moe_runner_config
        self.activation = activation_of(moe_runner_config)

    def join_block(self, block: torch.nn.Module, is_cuda: bool) -> None:
        """`block` is the model's module that routes the tokens and calls the layer."""
        self.factor = routing_factor(self.moe_runner_config, block, is_cuda)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        routing = dispatch_output.topk_output
        if TopKOutputChecker.format_is_bypassed(routing):
            raise InputError("SGLang's code for this model leaves its routing to other kernels. Serve it with vLLM.")
        weights = routing.topk_weights if self.factor == 1 else routing.topk_weights.float() * self.factor
        return StandardCombineInput(self.run(layer, dispatch_output.hidden_states, weights, routing.topk_ids))

    def run(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        """x and the result: [tokens, hidden]. topk_weights, topk_ids: [tokens, top_k]."""
        raise NotImplementedError


class Fp4MoeMethod(RoutedMethod, FusedMoEMethodBase):
    """SGLang routes, runs the shared experts and reduces across ranks; this gives the rank's weighted sum.

    stored: the layer in the checkpoint, or None with dummy weights.
    """

    def __init__(self, layer: Any, stored: StoredLayer | None, declaration: Declaration, options: Options) -> None:
        _refuse_other_contracts(layer)
        self.stored = stored
        self._declaration = declaration
        self._options = options

    def create_weights(self, layer: Any, moe_intermediate_size: int, **_sizes: Any) -> None:
        """The layer gets no parameters: `weights.py` hands its tensors straight to `served`."""
        layout = LayerLayout(
            name=layer.layer_name,
            num_experts=layer.num_experts,
            hidden=layer.hidden_size,
            intermediate=moe_intermediate_size,
            gated=layer.moe_runner_config.is_gated,
            biased=layer.with_bias,
        )
        if self.stored is not None:  # so that messages name the checkpoint's tensors
            layout = replace(layout, name=self.stored.layout.name, spelling=self.stored.layout.spelling)
        check_sizes(
            num_experts=layer.num_local_experts,
            hidden=layout.hidden,
            intermediate=layer.intermediate_size_per_partition,
            top_k=layer.top_k,
        )
        expert_map = [layer._map_global_expert_id_to_local_expert_id(expert) for expert in range(layer.num_experts)]
        self.served = ServedLayer(
            layout=layout,
            declaration=self._declaration,
            share=Share(expert_map=expert_map, tp_rank=layer.moe_tp_rank, tp_size=layer.moe_tp_size),
            device=torch.empty(0).device,  # SGLang has made it the default
            options=self._options,
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.served.has_started:
            self.served.finish_update()
            return
        settings = LayerSettings(
            activation=self.activation,
            usage=Usage(top_k=layer.top_k, dtype=layer.params_dtype, max_tokens=_largest_batch()),
            weights_inputs=self.moe_runner_config.apply_router_weight_on_input,
            batch_invariant=get_exec().deterministic.enable_deterministic_inference,
            bias_dtype=layer.params_dtype,
        )
        info_once(f"{self.served.start(settings, get_model().load_format)}.")
        layer.fp4_experts = self.served.experts

    def run(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        return self.served.experts(x, topk_weights, topk_ids)


class DenseMoeMethod(RoutedMethod, UnquantizedFusedMoEMethod):
    """On a CPU, a layer that the checkpoint leaves in 16 bits. SGLang's own code there knows few kinds of expert."""

    def process_weights_after_loading(self, layer: Any) -> None:
        pass

    def run(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        moe_config = self.moe_runner_config
        has_alpha = moe_config.activation == "silu" and moe_config.gemm1_alpha is not None
        fused = FusedExperts(
            w13=layer.w13_weight,
            w2=layer.w2_weight,
            w13_bias=getattr(layer, "w13_weight_bias", None),
            w2_bias=getattr(layer, "w2_weight_bias", None),
            interleaved=has_alpha and moe_config.gate_up_interleaved,
        )
        if moe_config.apply_router_weight_on_input:
            x = x * topk_weights.to(x.dtype)
            topk_weights = torch.ones_like(topk_weights)
        return run_fused(fused, self.activation, x, topk_weights, topk_ids).to(x.dtype)


def _largest_batch() -> int:
    """In tokens. Data-parallel attention ranks gather each other's."""
    schedule = get_schedule()
    chunk = schedule.chunked_prefill_size or 0
    return (chunk if chunk > 0 else schedule.max_prefill_tokens) * get_parallel().attn_dp_size


def _refuse_other_contracts(layer: Any) -> None:
    moe_config = layer.moe_runner_config
    if layer.num_fused_shared_experts:
        conflict = "makes its shared expert a routed one"
    elif moe_config.no_combine or moe_config.no_combine_rows:
        conflict = "sums the experts' outputs itself"
    elif layer.use_presharded_weights:
        conflict = "reads weights that were cut for each rank"
    else:
        return
    raise InputError(f"fp4_moe cannot start: SGLang's code for this model {conflict}. Serve it with vLLM.")
