"""`dense_experts` in place of vLLM's compiled kernel for unquantized experts."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

from fp4_moe_kernels.backends.base import local_experts
from fp4_moe_plugin.serving.cpu.dense_experts import FusedExperts, run_fused
from fp4_moe_plugin.serving.vllm.internals import activation_of, interleaves_gate_and_up


def _apply(
    self: Any,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    apply_router_weight_on_input: bool,
    **_: Any,
) -> None:
    """output, hidden_states: [tokens, hidden]. w1: [experts, rows of gate and up, hidden]. w2: down, likewise."""
    activation = activation_of(self.moe_config)
    interleaved = interleaves_gate_and_up(self.moe_config)
    fused = FusedExperts(w13=w1, w2=w2, w13_bias=self.w1_bias, w2_bias=self.w2_bias, interleaved=interleaved)
    if apply_router_weight_on_input:  # vLLM has applied them already
        topk_weights = torch.ones_like(topk_weights)
    experts = local_experts(topk_ids, len(w1), expert_map)
    output.copy_(run_fused(fused, activation, hidden_states, topk_weights, experts))


def install() -> None:
    CPUUnquantizedExperts.process_weights_after_loading = lambda self, layer: None
    CPUUnquantizedExperts.apply = _apply
