"""Unquantized experts in plain PyTorch, for the layers that a checkpoint leaves in 16 bits."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

from fp4_moe_kernels.backends.base import local_experts
from fp4_moe_plugin.checkpoint.dense import Expert
from fp4_moe_plugin.checkpoint.names import ExpertName, Stacking, split_projections
from fp4_moe_plugin.modeling.dense_moe import dense_moe
from fp4_moe_plugin.modeling.wide_products import WideProducts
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
    stacking = Stacking(interleaved=interleaves_gate_and_up(self.moe_config))
    w13_name = ExpertName(layer="", expert=0, stored="gate_up_proj" if activation.gated else "up_proj", suffix="weight")

    def by_projection(w13: Tensor | None, w2: Tensor | None, expert: int) -> dict[str, Tensor]:
        if w13 is None or w2 is None:
            return {}
        return dict(split_projections(w13_name, w13[expert], stacking), down=w2[expert])

    def fetch(expert: int) -> Expert:
        return Expert(by_projection(w1, w2, expert), by_projection(self.w1_bias, self.w2_bias, expert))

    if apply_router_weight_on_input:  # vLLM has applied them already
        topk_weights = torch.ones_like(topk_weights)
    experts = local_experts(topk_ids, len(w1), expert_map)
    with WideProducts():
        output.copy_(dense_moe(fetch, activation, hidden_states, topk_weights, experts))


def install() -> None:
    CPUUnquantizedExperts.process_weights_after_loading = lambda self, layer: None
    CPUUnquantizedExperts.apply = _apply
