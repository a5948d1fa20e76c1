"""AMD Quark: MXFP4, and NVFP4 written as a chain of two quantizers."""

from typing import Any

from fp4_moe_plugin.checkpoint.dialects.base import (
    Dialect,
    Json,
    LayerKey,
    Meaning,
    Role,
    Scheme,
    Schemes,
    float_format,
    is_routed_expert,
    layer_key,
)


def _read(quantization: Json, _model: Json) -> Schemes:
    if str(quantization.get("quant_method")).lower() != "quark":
        return {}
    entries: list[tuple[LayerKey | None, Json]] = [(None, quantization.get("global_quant_config") or {})]
    for pattern, entry in (quantization.get("layer_quant_config") or {}).items():
        if is_routed_expert(pattern):
            entries.append((layer_key(pattern), entry))
    return {
        key: Scheme(weights, _format(entry.get("input_tensors")) or "bf16")
        for key, entry in entries
        if (weights := _format(entry.get("weight"))) in ("nvfp4", "mxfp4")
    }


def _format(quantizer: Any) -> str | None:
    first = (quantizer[0] if isinstance(quantizer, list) and quantizer else quantizer) or {}
    return float_format({"fp4": 4, "fp8_e4m3": 8}.get(first.get("dtype", "")), first.get("group_size"))


DIALECT = Dialect(
    "quark",
    {
        "weight": Meaning(Role.CODES),
        "weight_scale": Meaning(Role.SCALES),
        "weight_scale_2": Meaning(Role.GLOBAL),
        "input_scale_2": Meaning(Role.INPUT),
    },
    _read,
)
