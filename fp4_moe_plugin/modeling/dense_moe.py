"""An MoE layer on unquantized weights that are fetched one expert at a time."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from fp4_moe_kernels import Activation
from fp4_moe_kernels.formats.rows import quantize_torch
from fp4_moe_kernels.formats.spec import Format
from fp4_moe_plugin.checkpoint.dense import Expert

Fetch = Callable[[int], Expert]  # gives the expert with a number
_ROWS_AT_ONCE = 1024  # so that the temporaries stay in a CPU's caches
_ROUND_ROWS = 64


class Visits(NamedTuple):
    """Some of the tokens that chose one expert. tokens: int64 [visits]. weights: the router's, FP32 [visits, 1]."""

    tokens: Tensor
    weights: Tensor


def visits_of(expert: int, topk_weights: Tensor, topk_ids: Tensor, least_parts: int = 1) -> list[Visits]:
    """All of them in order, in `least_parts` short parts or more. A part may be empty.

    Many visits are filled up to a round number, with visits of no weight. On a CPU, PyTorch compiles a product for
    each number of rows and keeps it, so that memory would otherwise grow with every layer.
    """
    tokens, choices = (topk_ids == expert).nonzero(as_tuple=True)
    weights = topk_weights[tokens, choices, None].float()
    unit = _ROUND_ROWS if len(tokens) > _ROUND_ROWS else 1
    filling = -len(tokens) % unit
    tokens = torch.cat([tokens, tokens[-1:].repeat(filling)])
    weights = torch.cat([weights, weights.new_zeros(filling, 1)])
    count = max(least_parts, math.ceil(len(tokens) / _ROWS_AT_ONCE))
    ends = [len(tokens) // unit * part // count * unit for part in range(1, count)]
    return list(map(Visits, tokens.tensor_split(ends), weights.tensor_split(ends)))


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
    observe: Callable[[Tensor], None] = lambda _hidden: None,
) -> Tensor:
    """The weighted sum of each token's experts, in the shape and type of x [tokens, hidden].

    topk_weights, topk_ids: [tokens, top_k]; an id of -1 stands for no expert.
    inputs: the format that both products' inputs are rounded to, if any.
    observe: is shown the inputs of the down projections, a few rows at a time.
    """
    x = rounded_to(x, inputs)
    total = torch.zeros_like(x, dtype=torch.float32)
    for index in topk_ids[topk_ids >= 0].unique().tolist():
        expert = fetch(index).to(x.device, x.dtype)
        for tokens, weights in visits_of(index, topk_weights, topk_ids):
            hidden = rounded_to(hidden_rows(x.index_select(0, tokens), expert, activation), inputs)
            observe(hidden)
            total.index_add_(0, tokens, project(hidden, expert, "down").mul_(weights))
    return total.to(x.dtype)
