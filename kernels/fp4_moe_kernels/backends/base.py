"""What `Fp4Experts` and the self-check ask of a backend."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fp4_moe_kernels.deltas import Deltas
from fp4_moe_kernels.formats.message import Messages


class Halves(NamedTuple):
    """The results of a layer's two halves, in the model's type.

    hidden: [sampled tokens * top_k, intermediate], after the activation; unspecified for a pair with no expert.
    output: [tokens, hidden].
    """

    hidden: Tensor
    output: Tensor


class Layer(nn.Module, ABC):
    """One layer's routed experts. Its parameters have experts first, so that a load balancer can move them.

    Its methods trust their arguments, which are those of `Fp4Experts.forward`, with FP32 router weights.
    """

    name: str
    num_experts: int
    input_types: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16, torch.float32)

    @property
    @abstractmethod
    def input_scale(self) -> Tensor | None:
        """The global scale that tokens are quantized with: an FP32 scalar for `nvfp4_static`, and otherwise None."""

    @abstractmethod
    def forward(
        self,
        x: Tensor | Messages,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        deltas: Deltas | None = None,
    ) -> Tensor:
        """[tokens, hidden]: each token's weighted sum over its experts."""

    @abstractmethod
    def halves(
        self,
        x: Tensor | Messages,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        sample: Tensor | slice,
    ) -> Halves:
        """As `forward`, but also with the first half's result for the tokens that `sample` selects."""


def local_experts(topk_ids: Tensor, num_experts: int, expert_map: Tensor | None) -> Tensor:
    """int64, shaped like `topk_ids`: each id's expert on this rank, or -1."""
    ids = topk_ids.long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = expert_map[ids.where(known, 0)].long().masked_fill_(~known, -1)
    return ids.masked_fill((ids < 0) | (ids >= num_experts), -1)
