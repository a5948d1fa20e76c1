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
    """`copies` and the result: [experts * tokens, hidden]. `experts` takes (x, topk_weights, topk_ids).

    These experts have no bias, so a row of zeros gives zeros, and only the other rows are computed.
    """
    num_tokens = len(copies) // num_experts
    rows = copies.any(dim=1).nonzero().flatten()
    topk_ids = (rows // num_tokens)[:, None]
    topk_weights = torch.ones_like(topk_ids, dtype=torch.float32)
    out = torch.zeros_like(copies)
    out[rows] = experts(copies[rows], topk_weights, topk_ids)
    return out
