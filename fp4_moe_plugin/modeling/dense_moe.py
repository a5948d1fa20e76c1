"""An MoE layer on unquantized weights that are fetched one expert at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from fp4_moe_kernels import Activation
from fp4_moe_kernels.formats.rows import quantize_torch
from fp4_moe_kernels.formats.spec import Format
from fp4_moe_plugin.checkpoint.dense import Expert

Fetch = Callable[[int], Expert]  # gives the expert with a number
ROWS_AT_ONCE = 1024  # so that the temporaries stay in a CPU's caches


@dataclass(frozen=True)
class Visits:
    """What one expert saw. tokens: int64 [visits]. weights: the router's, FP32 [visits].

    hidden: [visits, intermediate], the input of its down projection.
    """

    tokens: Tensor
    weights: Tensor
    hidden: Tensor


def project(x: Tensor, expert: Expert, projection: str) -> Tensor:
    """x: [tokens, inputs]. Returns FP32 [tokens, outputs]."""
    bias = expert.biases.get(projection)
    return linear(x, expert.matrices[projection].to(x), None if bias is None else bias.to(x)).float()


def hidden_rows(x: Tensor, expert: Expert, activation: Activation) -> Tensor:
    """The input of the expert's down projection, [tokens, intermediate] in the type of x [tokens, hidden]."""
    gate = project(x, expert, "gate") if activation.gated else None
    return activation(gate, project(x, expert, "up")).to(x.dtype)


def expert_rows(x: Tensor, expert: Expert, activation: Activation) -> Tensor:
    """The expert's output, FP32 in the shape of x [tokens, hidden]."""
    return project(hidden_rows(x, expert, activation), expert, "down")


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
    observe: Callable[[int, Visits], None] = lambda _expert, _visits: None,
) -> Tensor:
    """The weighted sum of each token's experts, in the shape and type of x [tokens, hidden].

    topk_weights, topk_ids: [tokens, top_k]; an id of -1 stands for no expert.
    inputs: the format that both products' inputs are rounded to, if any.
    observe: is told of each expert that a token chose, by its number.
    """
    x = rounded_to(x, inputs)
    total = torch.zeros_like(x, dtype=torch.float32)
    for index in topk_ids[topk_ids >= 0].unique().tolist():
        expert = fetch(index).to(x.device, x.dtype)
        tokens, choices = (topk_ids == index).nonzero(as_tuple=True)
        weights = topk_weights[tokens, choices].float()
        hidden = x.new_empty(len(tokens), expert.matrices["down"].shape[1])
        for start in range(0, len(tokens), ROWS_AT_ONCE):
            part = slice(start, start + ROWS_AT_ONCE)
            hidden[part] = rounded_to(hidden_rows(x.index_select(0, tokens[part]), expert, activation), inputs)
            total.index_add_(0, tokens[part], project(hidden[part], expert, "down").mul_(weights[part, None]))
        observe(index, Visits(tokens, weights, hidden))
    return total.to(x.dtype)
