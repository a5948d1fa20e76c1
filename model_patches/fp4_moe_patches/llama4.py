"""Llama 4 in Transformers.

It passes its experts no routing, but a copy of every token for every expert, scaled by the router's weight
or by zero. This can go once it calls them as the other models do.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def is_experts(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def run_experts(experts: Callable[[Tensor, Tensor, Tensor], Tensor], copies: Tensor, num_experts: int) -> Tensor:
    """copies: [experts * tokens, hidden]. These experts have no bias, so a zero row gives a zero row."""
    rows = copies.any(1).nonzero()
    out = torch.zeros_like(copies)
    out[rows[:, 0]] = experts(
        copies[rows[:, 0]], torch.ones_like(rows, dtype=torch.float32), rows // (len(copies) // num_experts)
    )
    return out
