"""An MoE layer on unquantized weights that are fetched one expert at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from fp4_moe_kernels import Activation

Expert = tuple[dict[str, Tensor], dict[str, Tensor]]  # matrices and biases, by projection


def project(x: Tensor, expert: Expert, projection: str) -> Tensor:
    matrix, bias = expert[0][projection], expert[1].get(projection)
    return linear(x, matrix.to(x), None if bias is None else bias.to(x)).float()


def hidden_rows(x: Tensor, expert: Expert, activation: Activation) -> Tensor:
    gate = project(x, expert, "gate") if activation.gated else None
    return activation(gate, project(x, expert, "up")).to(x.dtype)


def dense_moe(
    fetch: Callable[[int], Expert], activation: Activation, x: Tensor, topk_weights: Tensor, experts: Tensor,
    observe: Callable[[Tensor], None] = lambda hidden: None,
) -> Tensor:  # fmt: skip
    """experts: [tokens, top_k], with -1 for none. `observe` sees each expert's input to its down projection."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for index in experts[experts >= 0].unique().tolist():
        expert, (token, slot) = fetch(index), (experts == index).nonzero(as_tuple=True)
        observe(hidden := hidden_rows(x[token], expert, activation))
        total.index_add_(0, token, project(hidden, expert, "down") * topk_weights[token, slot, None])
    return total.to(x.dtype)
