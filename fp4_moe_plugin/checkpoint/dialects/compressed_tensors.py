"""compressed-tensors, as llm-compressor writes it: `nvfp4-pack-quantized` and `mxfp4-pack-quantized`."""

import re

from fp4_moe_plugin.checkpoint.dialects.base import (
    Dialect,
    Json,
    Meaning,
    Role,
    Scheme,
    Schemes,
    float_format,
    is_routed_expert,
    layer_key,
)
from fp4_moe_plugin.errors import CheckpointError


def _read(quantization: Json, _model: Json) -> Schemes:
    if str(quantization.get("quant_method")).lower().replace("_", "-") != "compressed-tensors":
        return {}
    general: Schemes = {}
    specific: Schemes = {}
    for group in (quantization.get("config_groups") or {}).values():
        weights = _format(group.get("weights"))
        if weights not in ("nvfp4", "mxfp4"):
            continue
        scheme = Scheme(weights, _format(group.get("input_activations")) or "bf16")
        general.setdefault(None, scheme)  # its pattern may reach the experts without naming them
        for target in group.get("targets", ()):
            if is_routed_expert(target):
                specific[layer_key(target.replace("\\.", "."))] = scheme
            elif target == "Linear":
                general[None] = scheme
    if general:
        _refuse_online_transforms(quantization)
    return general | specific


def _format(arguments: Json | None) -> str | None:
    if not arguments or str(arguments.get("type")).lower() != "float":
        return None
    return float_format(arguments.get("num_bits"), arguments.get("group_size"))


def _refuse_online_transforms(quantization: Json) -> None:
    groups = (quantization.get("transform_config") or {}).get("config_groups") or {}
    for name, group in groups.items():
        for use in group.get("apply", ()):
            targets = use.get("targets", ())
            targets = [targets] if isinstance(targets, str) else targets
            reaches_experts = any(re.search(r"^Linear$|experts|(gate|up|down)_proj", t) for t in targets)
            if reaches_experts and use.get("location") in ("input", "output"):
                raise CheckpointError(
                    f"The transform {name!r} rotates the experts' activations at run time, which fp4_moe "
                    "does not do. Use a checkpoint whose rotations are folded into its weights."
                )


DIALECT = Dialect(
    "compressed-tensors",
    {
        "weight_packed": Meaning(Role.CODES),
        "weight_scale": Meaning(Role.SCALES),
        "weight_global_scale": Meaning(Role.GLOBAL, divides=True),
        "input_global_scale": Meaning(Role.INPUT, divides=True),
        "weight_shape": Meaning(Role.UNUSED),
    },
    _read,
)
