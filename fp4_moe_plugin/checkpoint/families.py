"""The families whose experts are known without asking Transformers, which takes seconds to import.

The tests prove each entry that Transformers has against its code. The others follow vLLM's code for the family.
Any other family is proved when it is opened: see `modeling/proof.py`.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from fp4_moe_kernels import SWIGLU_OAI, Activation
from fp4_moe_plugin.checkpoint.config import text_config
from fp4_moe_plugin.checkpoint.dialects.base import Json

_FUNCTIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}

# (the text model's config, the layer's index) to the activation, or None if the config names an unknown one.
Rule = Callable[[Json, int], Activation | None]


def _named_by(key: str, default: str, gated: bool = True) -> Rule:
    """The rule for a family whose config names its activation under `key`."""

    def rule(config: Json, _layer: int) -> Activation | None:
        function = _FUNCTIONS.get(str(config.get(key) or default))
        return Activation(function, gated) if function else None

    return rule


_PLAIN = _named_by("hidden_act", default="silu")


def _gpt_oss(config: Json, _layer: int) -> Activation:
    """gpt-oss has a SwiGLU of its own, although its `hidden_act` says silu."""
    alpha = config.get("swiglu_alpha", SWIGLU_OAI.alpha)
    return replace(SWIGLU_OAI, alpha=alpha, limit=config.get("swiglu_limit", SWIGLU_OAI.limit))


def _deepseek_v4(config: Json, _layer: int) -> Activation | None:
    is_stated = "swiglu_limit" in config and config.get("hidden_act", "silu") == "silu"
    return Activation(limit=config["swiglu_limit"] or None) if is_stated else None


def _kimi(config: Json, layer: int) -> Activation | None:
    if config.get("hidden_act") != "situ":
        return _PLAIN(config, layer)
    if not config.get("activation_situ_beta"):
        return None
    return Activation("situ", gate_cap=config["activation_situ_beta"], up_cap=config.get("activation_situ_linear_beta"))


def _step(config: Json, layer: int) -> Activation:
    limits = config.get("swiglu_limits") or []
    if layer < len(limits) and limits[layer]:
        return Activation("silu_step", limit=float(limits[layer]))
    return Activation()


_PLAIN_FAMILIES = (
    "qwen2_moe",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_5_moe_text",
    "qwen3_vl_moe_text",
    "mixtral",
    "mistral4",
    "deepseek_v2",
    "deepseek_v3",
    "deepseek_v32",
    "kimi_k2",
    "glm4_moe",
    "glm4_moe_lite",
    "glm_moe_dsa",
    "minimax_m2",
    "granitemoe",
    "granitemoehybrid",
    "granitemoeshared",
    "olmoe",
    "llama4_text",
)
KNOWN: dict[str, Rule] = dict.fromkeys(_PLAIN_FAMILIES, _PLAIN) | {
    "gpt_oss": _gpt_oss,
    "gemma4_text": _named_by("hidden_activation", default="gelu_pytorch_tanh"),
    "nemotron_h": _named_by("mlp_hidden_act", default="relu2", gated=False),
    "deepseek_v4": _deepseek_v4,
    "deepseek_v41": _deepseek_v4,
    "deepseek_v41_text": _deepseek_v4,
    "kimi_linear": _kimi,
    "kimi_k3": _kimi,
    "step3p5": _step,
}


def family_of(config: Json) -> str | None:
    """The type of the text model, which a multimodal config nests."""
    return text_config(config).get("model_type")


def known_activation(config: Json, layer: int) -> Activation | None:
    """The activation of the layer with this number, or None if the table does not tell.

    A config that names no family at all has no code to ask, and means what its `hidden_act` says.
    """
    family = family_of(config)
    rule = _PLAIN if family is None else KNOWN.get(family)
    return rule(text_config(config), layer) if rule else None


def why_unservable(config: Json) -> str | None:
    """The reason, if vLLM's code for this family never hands the experts to a quantization method. Otherwise None."""
    if re.match("inkling", str(config.get("model_type"))):
        return "vLLM's code for Inkling fills its experts' stacked tensors itself, in a way that fp4_moe cannot join"
    return None
