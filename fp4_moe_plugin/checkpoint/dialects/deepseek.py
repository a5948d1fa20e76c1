"""DeepSeek-V4, Ling and their like: MXFP4 experts in a checkpoint that calls itself FP8."""

from collections.abc import Mapping
from typing import ClassVar

from fp4_moe_plugin.checkpoint.dialects.base import Dialect, Json, Meaning, Role, Scheme, Schemes, method_of


class DeepSeek(Dialect):
    name = "deepseek"
    suffixes: ClassVar[Mapping[str, Meaning]] = {
        "weight": Meaning(Role.CODES),
        "scale": Meaning(Role.SCALES),
        "weight_scale_inv": Meaning(Role.SCALES),
        "scale_inv": Meaning(Role.SCALES),
    }

    def read(self, quantization: Json, model: Json) -> Schemes:
        if method_of(quantization) not in ("fp8", "deepseek_v4_fp8"):
            return {}
        expert_type = (
            model.get("expert_dtype")
            or quantization.get("expert_dtype")
            or quantization.get("store_dtype")
            or quantization.get("routed_experts_quant_method")
        )
        if not expert_type:
            expert_type = "fp4" if str(model.get("model_type")).startswith("deepseek_v4") else "fp8"
        if expert_type not in ("fp4", "mxfp4"):
            return {}
        return {None: Scheme(weights="mxfp4", activations="fp8")}
