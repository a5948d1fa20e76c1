"""DeepSeek-V4, Ling and their like: MXFP4 experts in a checkpoint that calls itself FP8."""

from fp4_moe_plugin.checkpoint.dialects.base import Dialect, Json, Meaning, Role, Scheme, Schemes


def _read(quantization: Json, model: Json) -> Schemes:
    if str(quantization.get("quant_method")).lower() not in ("fp8", "deepseek_v4_fp8"):
        return {}
    stated = [model.get("expert_dtype")]
    stated += [quantization.get(key) for key in ("expert_dtype", "store_dtype", "routed_experts_quant_method")]
    default = "fp4" if str(model.get("model_type")).startswith("deepseek_v4") else "fp8"
    return {None: Scheme("mxfp4", "fp8")} if next(filter(None, stated), default) in ("fp4", "mxfp4") else {}


DIALECT = Dialect(
    "deepseek",
    {
        "weight": Meaning(Role.CODES),
        "scale": Meaning(Role.SCALES),
        "weight_scale_inv": Meaning(Role.SCALES),
        "scale_inv": Meaning(Role.SCALES),
    },
    _read,
)
