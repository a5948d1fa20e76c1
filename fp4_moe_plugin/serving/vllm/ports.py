"""How tensors get from vLLM's loaders to a `ServedLayer`, at start-up and in every kind of weight update.

A model's loader sends `experts.N.<projection>.<suffix>` to the `weight_loader` of the parameter `w13_<suffix>` or
`w2_<suffix>`. A *port* is such a parameter that holds nothing and only passes the tensor on, so a layer can have one
for each suffix of every dialect. vLLM publishes none of this as an interface.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.model_loader.reload.trace import TraceTensor

from fp4_moe_plugin.checkpoint.config import SUFFIXES
from fp4_moe_plugin.checkpoint.dialects.base import Role
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.loading.served import ServedLayer
from fp4_moe_plugin.serving.vllm.internals import interleaves_gate_and_up

_STEMS = ("w13", "w2")
# These get a port too, so that they are refused. Some models' loaders would skip them in silence.
_UNSUPPORTED_SUFFIXES = ("pre_quant_scale", "weight_zero_point")


def add_ports(layer: Any, served: ServedLayer) -> None:
    """`layer` is vLLM's `RoutedExperts`."""
    for suffix in (*SUFFIXES, *_UNSUPPORTED_SUFFIXES):
        for stem in _STEMS:
            port: Any = torch.nn.Parameter(torch.empty(0, dtype=torch.uint8), requires_grad=False)
            port.weight_loader = _weight_loader(layer.moe_config, served, suffix)
            if suffix in SUFFIXES and SUFFIXES[suffix].role is Role.SCALES:
                port.quant_method = "block"  # so that vLLM transposes them along with the codes
            layer.register_parameter(f"{stem}_{suffix}", port)


def _weight_loader(moe_config: Any, served: ServedLayer, suffix: str) -> Callable[..., bool | None]:
    projections = {"w1": "gate" if moe_config.is_act_and_mul else "up", "w3": "up", "w2": "down"}

    def weight_loader(
        param: Any,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool | None:
        """`loaded_weight` is one expert's, or with three axes a run of experts'. Success means that one is ours."""
        if shard_id not in projections or interleaves_gate_and_up(moe_config):
            raise InputError(
                f"vLLM's code for this model slices {weight_name} in a way that fp4_moe does not follow. "
                "Leave out --model-impl if you gave it, or serve the model without fp4_moe."
            )
        tensors = loaded_weight if loaded_weight.ndim == 3 else [loaded_weight]
        success = False
        for expert, tensor in enumerate(tensors, start=expert_id):
            if tensor.is_meta:
                ask_for_the_data(tensor)
                success = True
            elif served.receive(projections[shard_id], expert, suffix, tensor):
                success = True
        return success if return_success else None

    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]
    return weight_loader


def ask_for_the_data(tensor: Tensor) -> None:
    """Make a weight transfer send the real tensor through the loaders, where `tensor` is its stand-in with no data.

    A transfer first traces the loaders, to replace them by plain copies. It drops a tensor that nothing read, and
    keeps the loaders for one that met any operation but `copy_`. So this shows it such an operation.
    """
    if isinstance(tensor, TraceTensor):
        torch.empty(0, dtype=tensor.dtype, device="cpu").resize_as_(tensor)


def excuse_packed_ports(model_config: Any) -> None:
    """Let an update in 16 bits, which uses only the `weight` and bias ports, leave out those of codes and scales.

    A direct reload demands every parameter that the start-up loaded, except those that are preserved during sleep.
    Ports hold nothing, so listing them there costs nothing.
    """
    preserved = list(model_config.sleep_preserve_parameter_names)
    for suffix, meaning in SUFFIXES.items():
        if suffix != "weight" and meaning.role is not Role.BIAS:
            preserved += [f"*.{stem}_{suffix}" for stem in _STEMS]
    model_config.sleep_preserve_parameter_names = list(dict.fromkeys(preserved))


def call_after_every_load(layer: Any, hook: Callable[[], None]) -> None:
    """Every way of loading or updating weights ends by calling this attribute of each module that has it."""
    layer.process_weights_after_loading = hook


def exempt_from_layerwise_reload(layer: Any) -> None:
    """That reload counts the values that are copied into parameters, and nothing is copied into a port."""
    for module in layer.modules():
        module._skip_layerwise_reload = True
