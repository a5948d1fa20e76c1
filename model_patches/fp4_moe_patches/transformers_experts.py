"""Every MoE model in Transformers.

Transformers 5 cannot load FP4 experts and does not say so: it leaves them random, or drops their global
scales. It also allocates 16-bit experts whether or not they are needed. So the model is built with a
weightless `ExpertsSlot` in place of each layer's experts. This can go once Transformers lets a caller
supply the experts.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fp4_moe_patches import llama4

# (x, topk_weights, topk_ids) to the weighted sum
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


class ExpertsSlot(nn.Module):
    experts: Experts

    def __init__(self, replaced: nn.Module) -> None:
        super().__init__()
        self.llama4_experts = replaced.num_experts if llama4.is_experts(replaced) else 0

    def forward(self, x: Tensor, topk_ids: Tensor | None = None, topk_weights: Tensor | None = None) -> Tensor:
        if topk_ids is None or topk_weights is None:
            assert isinstance(self.llama4_experts, int)
            return llama4.run_experts(self.experts, x, self.llama4_experts)
        return self.experts(x, topk_weights, topk_ids)


@contextmanager
def slots_for_experts() -> Iterator[None]:
    """While a model is built, each module that it calls `experts` becomes an `ExpertsSlot`."""

    def replace(_parent: nn.Module, name: str, module: nn.Module | None) -> nn.Module | None:
        is_stack = name == "experts" and module is not None and not isinstance(module, nn.ModuleList | nn.ModuleDict)
        return ExpertsSlot(module) if is_stack and module is not None else None

    with torch.nn.modules.module.register_module_module_registration_hook(replace):  # type: ignore[arg-type]
        yield
