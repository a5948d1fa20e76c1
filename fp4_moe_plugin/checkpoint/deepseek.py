"""DeepSeek-V4 and its like: MXFP4 experts in a checkpoint that calls itself FP8."""

from fp4_moe_plugin.checkpoint.dialect import Dialect, Json, Meaning, Role, Scheme, Schemes


def _read(quantization: Json, model: Json) -> Schemes:
    is_fp8 = str(quantization.get("quant_method")).lower() in ("fp8", "deepseek_v4_fp8")
    has_fp4 = model.get("expert_dtype") == "fp4" or quantization.get("store_dtype") == "mxfp4"
    return {None: Scheme("mxfp4", "fp8")} if is_fp8 and has_fp4 else {}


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
