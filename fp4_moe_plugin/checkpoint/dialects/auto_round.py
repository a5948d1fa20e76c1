"""Intel AutoRound: MXFP4, under the tensor names of compressed-tensors."""

from fp4_moe_plugin.checkpoint.dialects.base import (
    Dialect,
    Json,
    Scheme,
    Schemes,
    is_routed_expert,
    layer_key,
    method_of,
)
from fp4_moe_plugin.checkpoint.dialects.compressed_tensors import CompressedTensors
from fp4_moe_plugin.errors import CheckpointError


class AutoRound(Dialect):
    name = "auto-round"
    suffixes = CompressedTensors.suffixes

    def read(self, quantization: Json, model: Json) -> Schemes:
        if method_of(quantization) != "auto-round":
            return {}
        schemes: Schemes = {}
        if general := _scheme(quantization):
            schemes[None] = general
        for name, overrides in (quantization.get("extra_config") or {}).items():
            if is_routed_expert(name) and (scheme := _scheme(quantization | overrides)):
                schemes[layer_key(name.replace("\\.", "."))] = scheme
        if schemes and (quantization.get("rotation_config") or quantization.get("hadamard_config")):
            raise CheckpointError(
                "This AutoRound checkpoint rotates its activations at run time, which fp4_moe does not do. "
                "Use one that was made without rotations."
            )
        return schemes


def _scheme(settings: Json) -> Scheme | None:
    if "mx_fp" not in str(settings.get("data_type")).lower() or settings.get("bits") != 4:
        return None
    activations = {4: "mxfp4", 8: "mxfp8"}.get(settings.get("act_bits", 16), "bf16")
    return Scheme(weights="mxfp4", activations=activations)
