"""Every MoE model in Transformers.

Transformers 5 cannot load FP4 experts and does not say so: it leaves them random, or drops their global
scales. It also allocates 16-bit experts whether or not they are needed. So the model is built with a
weightless `ExpertsSlot` in place of each layer's experts. This can go once Transformers lets a caller
supply the experts.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from fp4_moe_patches import llama4


class ExpertsSlot(nn.Module):
    """Takes the calls that a model makes to one layer's experts, and passes them to `experts`, which the caller sets.

    experts: from (x [tokens, hidden], topk_weights, topk_ids [tokens, top_k]) to the weighted sum, shaped like x.
    """

    experts: Callable[[Tensor, Tensor, Tensor], Tensor]
    num_llama4_experts: int  # 0 in any other model

    def __init__(self, replaced: nn.Module) -> None:
        super().__init__()
        self.num_llama4_experts = cast(int, replaced.num_experts) if llama4.is_experts(replaced) else 0

    def forward(self, x: Tensor, topk_ids: Tensor | None = None, topk_weights: Tensor | None = None) -> Tensor:
        if topk_ids is None or topk_weights is None:
            return llama4.run_experts(self.experts, x, self.num_llama4_experts)
        return self.experts(x, topk_weights, topk_ids)


@contextmanager
def slots_for_experts() -> Iterator[None]:
    """While a model is built, each module that it calls `experts` becomes an `ExpertsSlot`."""

    def replace(_parent: nn.Module, name: str, module: nn.Module | None) -> nn.Module | None:
        """None leaves a module as it is. A list or dict of experts is not called as one, so it stays."""
        if name != "experts" or module is None or isinstance(module, nn.ModuleList | nn.ModuleDict):
            return None
        return ExpertsSlot(module)

    with torch.nn.modules.module.register_module_module_registration_hook(replace):  # type: ignore[arg-type]
        yield
