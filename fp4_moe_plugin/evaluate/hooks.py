"""Hooks on a Transformers model's experts, be they its own or the plugin's."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fp4_moe_plugin.checkpoint.dialects.base import LayerKey, layer_key

# By layer, a tensor for each window, with a row for each token. Two rows are equal if they chose the same experts.
Routes = dict[LayerKey | None, list[Tensor]]


def _expert_modules(model: nn.Module) -> dict[str, nn.Module]:
    """One for each layer: a slot's `Fp4Experts` is called `experts` too."""
    names = [name for name, _ in model.named_modules() if name.endswith(".experts")]
    return {name: model.get_submodule(name) for name in names if name.removesuffix(".experts") not in names}


@contextmanager
def recording_routes(model: nn.Module) -> Iterator[Routes]:
    routes: Routes = defaultdict(list)
    num_tokens = 0

    def count_tokens(_module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        nonlocal num_tokens
        num_tokens = inputs[0].numel()

    def record(key: LayerKey | None, _module: nn.Module, inputs: tuple[Any, ...], options: dict[str, Any]) -> None:
        x, *routing = *inputs, *options.values()
        ids = next((tensor for tensor in routing if not tensor.is_floating_point()), None)
        if ids is None:  # Llama 4 gives every expert a copy of each token, which is zero unless it was chosen
            routes[key].append(x.any(dim=1).view(-1, num_tokens).T.cpu())
        else:
            routes[key].append(ids.sort().values.to("cpu", torch.int16))

    with ExitStack() as hooks:
        hooks.enter_context(model.get_input_embeddings().register_forward_pre_hook(count_tokens))  # type: ignore[operator]
        for name, module in _expert_modules(model).items():
            hook = functools.partial(record, layer_key(name))
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield routes


def rerouted_shares(ours: Routes, theirs: Routes) -> dict[LayerKey | None, float]:
    """By layer, the share of tokens that have another set of experts."""
    shares = {}
    for key in ours.keys() & theirs.keys():
        our_rows = torch.cat(ours[key])
        their_rows = torch.cat(theirs[key])
        is_comparable = our_rows.shape == their_rows.shape
        shares[key] = (our_rows != their_rows).any(1).double().mean().item() if is_comparable else 1.0
    return shares


def disturb_last_bits(model: nn.Module) -> None:
    """From now on, the experts' results are off by up to their last bit, as if summed in another order."""
    generator = torch.Generator().manual_seed(0)

    def disturb(_module: nn.Module, _inputs: Any, y: Tensor) -> Tensor:
        noise = (2 * torch.rand(y.shape, generator=generator) - 1).to(y.device)
        return (y.float() * (1 + noise * torch.finfo(y.dtype).eps)).to(y.dtype)

    for module in _expert_modules(model).values():
        module.register_forward_hook(disturb)
