"""AMD Quark: MXFP4, and NVFP4 written as a chain of two quantizers."""

from collections.abc import Mapping
from typing import Any, ClassVar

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
    method_of,
)


class Quark(Dialect):
    name = "quark"
    suffixes: ClassVar[Mapping[str, Meaning]] = {
        "weight": Meaning(Role.CODES),
        "weight_scale": Meaning(Role.SCALES),
        "weight_scale_2": Meaning(Role.GLOBAL),
        "input_scale_2": Meaning(Role.INPUT),
    }

    def read(self, quantization: Json, model: Json) -> Schemes:
        if method_of(quantization) != "quark":
            return {}
        entries: list[tuple[LayerKey | None, Json]] = [(None, quantization.get("global_quant_config") or {})]
        for pattern, entry in (quantization.get("layer_quant_config") or {}).items():
            if is_routed_expert(pattern):
                entries.append((layer_key(pattern), entry))
        schemes: Schemes = {}
        for key, entry in entries:
            weights = _format(entry.get("weight"))
            if weights in ("nvfp4", "mxfp4"):
                schemes[key] = Scheme(weights=weights, activations=_format(entry.get("input_tensors")) or "bf16")
        return schemes


def _format(quantizer: Any) -> str | None:
    """The format of one quantizer's settings, or of the first in a chain."""
    if not quantizer:
        return None
    first = (quantizer[0] or {}) if isinstance(quantizer, list) else quantizer
    bits = {"fp4": 4, "fp8_e4m3": 8}.get(first.get("dtype", ""))
    return float_format(bits, first.get("group_size"))
