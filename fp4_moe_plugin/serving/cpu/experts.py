"""Unquantized experts in plain PyTorch, for the layers that a checkpoint leaves in 16 bits."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

from fp4_moe_kernels.reference import local_experts
from fp4_moe_plugin.serving.internals import activation_of


def _apply(
    self: Any, output: Tensor, hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor,
    topk_ids: Tensor, expert_map: Tensor | None, apply_router_weight_on_input: bool, **_: Any,
) -> None:  # fmt: skip
    activation, experts = activation_of(self.moe_config), local_experts(topk_ids, len(w1), expert_map)
    total = torch.zeros_like(output, dtype=torch.float32)
    for expert in experts[experts >= 0].unique().tolist():
        token, slot = (experts == expert).nonzero(as_tuple=True)
        biases = [None if bias is None else bias[expert] for bias in (self.w1_bias, self.w2_bias)]
        z = linear(hidden_states[token], w1[expert], biases[0]).float()
        if self.moe_config.activation.value == "swigluoai":
            hidden = activation(z[:, 0::2], z[:, 1::2])
        else:
            hidden = activation(*z.chunk(2, dim=1)) if activation.gated else activation(None, z)
        y = linear(hidden.to(w2.dtype), w2[expert], biases[1]).float()
        total.index_add_(0, token, y if apply_router_weight_on_input else y * topk_weights[token, slot, None])
    output.copy_(total)


def install() -> None:
    CPUUnquantizedExperts.process_weights_after_loading = lambda self, layer: None
    CPUUnquantizedExperts.apply = _apply
