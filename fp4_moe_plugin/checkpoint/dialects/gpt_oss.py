"""gpt-oss: MXFP4 weights alone, all experts in one tensor, with gate and up rows alternating."""

from fp4_moe_plugin.checkpoint.dialects.base import Dialect, Json, Meaning, Role, Scheme, Schemes


def _read(quantization: Json, _model: Json) -> Schemes:
    is_ours = str(quantization.get("quant_method")).lower() in ("mxfp4", "gpt_oss_mxfp4")
    return {None: Scheme("mxfp4", "bf16")} if is_ours else {}


DIALECT = Dialect(
    "gpt-oss",
    {"blocks": Meaning(Role.CODES), "scales": Meaning(Role.SCALES), "bias": Meaning(Role.BIAS)},
    _read,
)
