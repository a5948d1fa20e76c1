"""NVIDIA ModelOpt: `NVFP4`, `W4A16_NVFP4`, and `MIXED_PRECISION` with those on the experts."""

from fp4_moe_plugin.checkpoint.dialects.base import (
    Dialect,
    Json,
    Meaning,
    Role,
    Scheme,
    Schemes,
    is_routed_expert,
    layer_key,
)

_ALGORITHMS = {"NVFP4": Scheme("nvfp4", "nvfp4"), "W4A16_NVFP4": Scheme("nvfp4", "bf16")}


def _read(quantization: Json, _model: Json) -> Schemes:
    settings = quantization.get("quantization", quantization)  # hf_quant_config.json nests them
    # The list of layers comes first, since `config_groups` can claim activations that were not quantized.
    schemes = {
        layer_key(name): scheme
        for name, entry in (settings.get("quantized_layers") or {}).items()
        if is_routed_expert(name) and (scheme := _scheme(entry.get("quant_algo")))
    }
    scheme = _scheme(settings.get("moe_quant_algo")) or _scheme(settings.get("quant_algo"))
    if schemes or scheme is None:
        return schemes
    groups = (settings.get("config_groups") or {}).values()
    weight_only = groups and not any(group.get("input_activations") for group in groups)
    return {None: _ALGORITHMS["W4A16_NVFP4"] if weight_only else scheme}


def _scheme(algorithm: object) -> Scheme | None:
    return _ALGORITHMS.get(str(algorithm).upper())


DIALECT = Dialect(
    "modelopt",
    {
        "weight": Meaning(Role.CODES),
        "weight_scale": Meaning(Role.SCALES),
        "weight_scale_2": Meaning(Role.GLOBAL),
        "input_scale": Meaning(Role.INPUT),
    },
    _read,
)
