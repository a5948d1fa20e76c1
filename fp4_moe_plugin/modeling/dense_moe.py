"""An MoE layer on unquantized weights that are fetched one expert at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from fp4_moe_kernels import Activation
from fp4_moe_kernels.formats.rows import quantize_torch
from fp4_moe_kernels.formats.spec import Format
from fp4_moe_plugin.checkpoint.dense import Expert

Fetch = Callable[[int], Expert]  # gives the expert with a number


def project(x: Tensor, expert: Expert, projection: str) -> Tensor:
    """x: [tokens, inputs]. Returns FP32 [tokens, outputs]."""
    bias = expert.biases.get(projection)
    return linear(x, expert.matrices[projection].to(x), None if bias is None else bias.to(x)).float()


def hidden_rows(x: Tensor, expert: Expert, activation: Activation) -> Tensor:
    """The input of the expert's down projection, [tokens, intermediate] in the type of x [tokens, hidden]."""
    gate = project(x, expert, "gate") if activation.gated else None
    return activation(gate, project(x, expert, "up")).to(x.dtype)


def expert_rows(x: Tensor, expert: Expert, activation: Activation, inputs: Format | None = None) -> Tensor:
    """The expert's output, FP32 in the shape of x [tokens, hidden]. Down's input is first rounded to `inputs`."""
    return project(rounded_to(hidden_rows(x, expert, activation), inputs), expert, "down")


def rounded_to(x: Tensor, format: Format | None) -> Tensor:
    """What is left of x [tokens, width] in an activation format that needs no static scale."""
    if format is None or format.element is None:
        return x
    return quantize_torch(x, format, None).dequantize()[:, : x.shape[1]].to(x.dtype)


def dense_moe(
    fetch: Fetch,
    activation: Activation,
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    inputs: Format | None = None,
) -> Tensor:
    """The weighted sum of each token's experts, in the shape and type of x [tokens, hidden].

    topk_weights, topk_ids: [tokens, top_k]; an id of -1 stands for no expert.
    inputs: the format that both products' inputs are rounded to, if any.
    """
    x = rounded_to(x, inputs)
    total = torch.zeros_like(x, dtype=torch.float32)
    for index in topk_ids[topk_ids >= 0].unique().tolist():
        tokens, choices = (topk_ids == index).nonzero(as_tuple=True)
        y = expert_rows(x[tokens], fetch(index), activation, inputs)
        total.index_add_(0, tokens, y.mul_(topk_weights[tokens, choices, None]))
    return total.to(x.dtype)
