"""An MoE layer on unquantized weights that are fetched one expert at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from fp4_moe_kernels import Activation
from fp4_moe_plugin.checkpoint.dense import Expert


def project(x: Tensor, expert: Expert, projection: str) -> Tensor:
    """x: [tokens, inputs]. Returns FP32 [tokens, outputs]."""
    bias = expert.biases.get(projection)
    return linear(x, expert.matrices[projection].to(x), None if bias is None else bias.to(x)).float()


def hidden_rows(x: Tensor, expert: Expert, activation: Activation) -> Tensor:
    """The input of the expert's down projection, [tokens, intermediate] in the type of x [tokens, hidden]."""
    gate = project(x, expert, "gate") if activation.gated else None
    return activation(gate, project(x, expert, "up")).to(x.dtype)


def dense_moe(
    fetch: Callable[[int], Expert],
    activation: Activation,
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    observe: Callable[[Tensor], None] | None = None,
) -> Tensor:
    """The weighted sum of each token's experts, in the shape and type of x [tokens, hidden].

    fetch: gives the expert with a number. topk_weights, topk_ids: [tokens, top_k]; an id of -1 stands for no expert.
    observe: is called with each expert's `hidden_rows`.
    """
    total = torch.zeros_like(x, dtype=torch.float32)
    for index in topk_ids[topk_ids >= 0].unique().tolist():
        expert = fetch(index)
        tokens, choices = (topk_ids == index).nonzero(as_tuple=True)
        hidden = hidden_rows(x[tokens], expert, activation)
        if observe is not None:
            observe(hidden)
        total.index_add_(0, tokens, project(hidden, expert, "down") * topk_weights[tokens, choices, None])
    return total.to(x.dtype)
