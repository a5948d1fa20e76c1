"""A layer's conventions, found by running Transformers' own code for its experts.

The activation is the one of ours that gives the module's output. The order of the rows, and the orientation of square
matrices, are read off tensors of row numbers that are loaded under the checkpoint's names.
"""

import copy
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fp4_moe_kernels import Activation
from fp4_moe_kernels.activation import FUNCTIONS
from fp4_moe_patches import llama4
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.checkpoint.names import ExpertName, Stacking, split_projections
from fp4_moe_plugin.errors import LayoutError
from fp4_moe_plugin.modeling.skeleton import Skeleton, is_transposed, sizes_of

_WIDTH = 16  # of the expert that is run; its hidden size is the real one
_TOLERANCE = 1e-5  # GELU and its tanh form differ by ten times more


def prove(skeleton: Skeleton, module_name: str, layer: StoredLayer) -> StoredLayer:
    """The layer with the stacking and the activation that the model's code gives it."""
    module = skeleton.model.get_submodule(module_name)
    activation = _activation(module, layer)
    stacking = Stacking(
        transposed=_transposed(skeleton, module, layer), interleaved=_interleaved(skeleton, module, layer)
    )
    return replace(layer, stacking=stacking, activation=activation)


def _refusal(layer: StoredLayer, reason: str) -> LayoutError:
    return LayoutError(f"{layer.layout.name} {reason}, which fp4_moe does not support. Use this model without it.")


def _activation(module: Any, layer: StoredLayer) -> Activation:
    """The activation of ours that reproduces the module's output, on one small random expert."""
    if others := [name for name, _ in module.named_parameters() if not re.fullmatch(r"\w+_proj(_bias)?", name)]:
        raise _refusal(layer, f"applies {others[0]} inside each expert")
    generator = torch.Generator().manual_seed(0)
    hidden = sizes_of(module).hidden
    shapes = {"gate": (_WIDTH, hidden), "up": (_WIDTH, hidden), "down": (hidden, _WIDTH)}
    gated = hasattr(module, "gate_up_proj")
    matrices = {}
    for projection, (outputs, inputs) in shapes.items():
        matrices[projection] = torch.randn(outputs, inputs, generator=generator).double() / inputs**0.5
    biases = {}
    if hasattr(module, "down_proj_bias"):
        for projection, (outputs, _) in shapes.items():
            biases[projection] = torch.randn(outputs, generator=generator).double()
    # Small rows tell the curves apart, and large ones reach any limit.
    x = torch.randn(12, hidden, generator=generator).double() * torch.logspace(-0.5, 3, 12)[:, None]
    weights = torch.full((len(x), 1), 0.75, dtype=torch.float64)
    ids = torch.zeros(len(x), 1, dtype=torch.long)
    small = _with_one_expert(module, matrices, biases)
    if llama4.is_experts(module):  # its caller has applied the router's weights
        weights = torch.ones_like(weights)
        theirs = small(x)
    else:
        theirs = small(x, ids, weights)
    gate = linear(x, matrices["gate"], biases.get("gate")) if gated else None
    up = linear(x, matrices["up"], biases.get("up"))
    for activation in _candidates(module, gated):
        ours = weights * linear(activation(gate, up), matrices["down"], biases.get("down"))
        if ((ours - theirs).norm(dim=1) <= _TOLERANCE * theirs.norm(dim=1)).all():
            return activation
    steps = ", ".join(type(child).__name__ for child in module.children())
    raise _refusal(layer, f"computes a function of its own ({steps or type(module).__name__})")


def _with_one_expert(module: Any, matrices: dict[str, Tensor], biases: dict[str, Tensor]) -> Any:
    """A copy of the module whose only expert has these matrices [outputs, inputs] and biases, by projection."""
    small = copy.copy(module)
    small._parameters = {}
    small.num_experts = 1
    for suffix, tensors in (("", matrices), ("_bias", biases)):
        if not tensors:
            continue
        fused = torch.stack([tensors["gate"], tensors["up"]], dim=1 if _alternates(module) else 0).flatten(0, 1)
        for name, value in {"gate_up_proj": fused, "up_proj": tensors["up"], "down_proj": tensors["down"]}.items():
            if hasattr(module, name + suffix):
                value = value.T if value.ndim == 2 and is_transposed(module) else value
                setattr(small, name + suffix, nn.Parameter(value[None], requires_grad=False))
    return small


def _alternates(module: Any) -> bool:
    """Whether the module keeps its gate and up rows alternating."""
    return not getattr(module, "is_concatenated", True)


def _candidates(module: Any, gated: bool) -> Iterator[Activation]:
    """Our activations, with each constant that the module keeps tried in each role."""
    constants = {
        name: float(value)
        for each in module.modules()
        for name, value in vars(each).items()
        if type(value) in (int, float) and value > 0 and re.search("limit|clamp|clip|alpha|beta|cap", name)
    }
    numbers = sorted(set(constants.values()))
    for function, limit in itertools.product(FUNCTIONS, [None, *numbers]):
        if function == "situ":
            yield from (Activation(function, gated, gate_cap=cap, up_cap=limit) for cap in numbers)
        elif function != "silu_step" or limit is not None:
            yield Activation(function, gated, limit=limit)
    for alpha, beta, limit in itertools.product([1.0, *numbers], [0.0, 1.0, *numbers], [None, *numbers]):
        yield Activation("silu", gated, alpha=alpha, beta=beta, limit=limit)


def _first_expert(layer: StoredLayer) -> dict[ExpertName, str]:
    """The name in the checkpoint of each matrix or stack that holds a part of the first expert."""
    return {
        name: parts["weight"].name
        for name, parts in layer.matrices.items()
        if name.expert in (None, 0) and "weight" in parts
    }


def _loaded(skeleton: Skeleton, tensors: dict[str, Tensor], parameter: str) -> Tensor | None:
    """What Transformers makes of these tensors, or None if it does not take them for this parameter."""
    placement = skeleton.place(tensors)
    values = [value for name, value in placement.values.items() if name.endswith(f".experts.{parameter}")]
    return values[0] if len(values) == 1 and not placement.unplaced else None


def _transposed(skeleton: Skeleton, module: Any, layer: StoredLayer) -> bool:
    """Whether the stored stacks are [experts, inputs, outputs].

    Their shapes show it, unless gate, up and down are stacked apart and all are square.
    """
    stacks = {name.projection: stored for name, stored in _first_expert(layer).items() if name.expert is None}
    if layer.layout.hidden != layer.layout.intermediate or "gate_up" in stacks or "down" not in stacks:
        return layer.stacking.transposed
    if layer.is_packed:  # two codes to a byte, so the stored matrices are not square
        return layer.stacking.transposed
    loaded = _loaded(skeleton, {stacks["down"]: torch.zeros(1, 2, 3)}, "down_proj")
    if loaded is None:
        raise _refusal(layer, "has square matrices in a layout that the model's code does not read")
    loading_transposes = loaded.shape == (1, 3, 2)
    return loading_transposes != is_transposed(module)


def _interleaved(skeleton: Skeleton, module: Any, layer: StoredLayer) -> bool:
    """Whether the stored gate and up rows alternate. It refuses any other order, and a gate that is stored as up."""
    names = {name: stored for name, stored in _first_expert(layer).items() if name.projection != "down"}
    fused = [name for name in layer.matrices if name.projection == "gate_up"]
    if not hasattr(module, "gate_up_proj"):
        return False
    rows = torch.arange(2.0 * _WIDTH)[:, None]
    stored_rows = {"gate_up": rows, "gate": rows[:_WIDTH], "up": rows[_WIDTH:]}
    tensors = {}
    for name, stored in names.items():
        matrix = stored_rows[name.projection]
        if name.expert is not None:
            tensors[stored] = matrix
        elif layer.stacking.transposed:
            tensors[stored] = matrix.T[None]
        else:
            tensors[stored] = matrix[None]
    loaded = _loaded(skeleton, tensors, "gate_up_proj")
    if loaded is None or loaded.numel() != len(rows):  # a quantizer's layout, under the names of the model's own code
        if fused and fused[0].stored != "gate_up_proj":
            raise _refusal(layer, f"joins gate and up as {fused[0].stored}, in an order that cannot be told")
        return bool(fused) and _alternates(module)
    whole = ExpertName(layer.layout.name, expert=0, stored="gate_up_proj", suffix="weight")
    theirs = dict(split_projections(whole, loaded.flatten(), Stacking(interleaved=_alternates(module))))
    possible = (False, True) if fused else (False,)
    for interleaved in possible:
        ours = dict(split_projections(whole, rows.flatten(), Stacking(interleaved=interleaved)))
        if all(torch.equal(ours[projection], theirs[projection]) for projection in ours):
            return interleaved
    raise _refusal(layer, "orders its gate and up rows in a way of its own")
