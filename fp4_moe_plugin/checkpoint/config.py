"""What a model's config says about its experts. Where the tensors say otherwise, they decide."""

import json
import re
from dataclasses import dataclass, replace

import torch

from fp4_moe_kernels import SWIGLU_OAI, Activation
from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_plugin.checkpoint import compressed_tensors, deepseek, gpt_oss, modelopt, quark
from fp4_moe_plugin.checkpoint.dialect import Dialect, Json, Scheme, Schemes, layer_key
from fp4_moe_plugin.errors import CheckpointError

# ModelOpt goes before DeepSeek, whose config it keeps when it requantizes that model.
DIALECTS = (compressed_tensors.DIALECT, quark.DIALECT, gpt_oss.DIALECT, modelopt.DIALECT, deepseek.DIALECT)
SUFFIXES = {suffix: meaning for dialect in DIALECTS for suffix, meaning in dialect.suffixes.items()}

_FUNCTIONS = {
    "silu": "silu",
    "swish": "silu",
    "swiglu": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
    "situ": "situ",
}
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")


@dataclass(frozen=True)
class Declaration:
    """`dialect` is None for an unquantized checkpoint, whose experts become NVFP4 as they load."""

    dialect: Dialect | None
    schemes: Schemes

    def scheme(self, layer: str) -> Scheme:
        """For a layer that holds FP4 tensors. If the config does not list it, it is taken as weight-only."""
        scheme = self.schemes.get(layer_key(layer)) or self.schemes.get(None)
        return scheme or replace(next(iter(self.schemes.values())), activations="bf16")


def text_config(config: Json) -> Json:
    return config | (config.get("text_config") or {})


def quantization_config(config: Json) -> Json | None:
    text = text_config(config)
    return config.get("quantization_config") or text.get("quantization_config") or text.get("compression_config")


def declaration_of(config: Json, quantization: Json | None) -> Declaration:
    if not has_experts(config):
        raise CheckpointError(
            f"This {config.get('model_type', '')} model has no experts, and fp4_moe works on nothing else. "
            "Use a mixture-of-experts model."
        )
    dialect: Dialect | None = None
    schemes: Schemes = {None: Scheme("nvfp4", "nvfp4")}
    if quantization:
        dialect, schemes = _read_schemes(config, quantization)
    if own := config.get("fp4_moe"):
        activations = own.get("activations") if isinstance(own, dict) else None
        if activations not in tuple(FORMATS):
            raise CheckpointError(
                f'config.json has "fp4_moe": {json.dumps(own)}, but its "activations" must be one of: '
                f"{', '.join(FORMATS)}."
            )
        schemes = {key: replace(scheme, activations=activations) for key, scheme in schemes.items()}
    return Declaration(dialect, schemes)


def _read_schemes(config: Json, quantization: Json) -> tuple[Dialect, Schemes]:
    for dialect in DIALECTS:
        try:
            schemes = dialect.read(quantization, text_config(config))
        except (AttributeError, TypeError) as error:
            raise CheckpointError(
                f"The quantization config is not laid out as {dialect.name} writes it ({error}). "
                "Restore the model's own config."
            ) from error
        if schemes:
            return dialect, schemes
    method = quantization.get("quant_method") or "an unnamed method"
    raise CheckpointError(
        f"The checkpoint is quantized with {method}, and its config declares no NVFP4 or MXFP4 experts. "
        "Serve it without fp4_moe, or make FP4 experts from a 16-bit or FP8 model with `fp4-moe convert`."
    )


def has_experts(config: Json) -> bool:
    """Whether any setting counts experts. Families spell that in many ways, and nest it."""
    return any(
        has_experts(value) if isinstance(value, dict) else bool(value) and bool(re.search("expert|moe", key))
        for key, value in config.items()
        if isinstance(key, str) and key != "fp4_moe" and "quant" not in key
    )


def num_experts_of(config: Json) -> int | None:
    text = text_config(config)
    return next((text[key] for key in _EXPERT_COUNTS if isinstance(text.get(key), int)), None)


def top_k_of(config: Json) -> int | None:
    text = text_config(config)
    keys = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k")
    return next((text[key] for key in keys if isinstance(text.get(key), int)), None)


def dtype_of(config: Json) -> torch.dtype:
    """The 16-bit type that the model runs in."""
    text = text_config(config)
    return torch.float16 if (text.get("dtype") or text.get("torch_dtype")) == "float16" else torch.bfloat16


def is_gpt_oss(config: Json) -> bool:
    return config.get("model_type") == "gpt_oss"


def weights_inputs(config: Json) -> bool:
    """Whether the router's weight scales an expert's input instead of its output."""
    return str(config.get("model_type")).startswith("llama4")


def activation_of(config: Json, gated: bool) -> Activation:
    text = text_config(config)
    name = text.get("mlp_hidden_act") or text.get("hidden_activation") or text.get("hidden_act") or "silu"
    limit = text.get("swiglu_limit") or None
    if is_gpt_oss(config) or name == "swigluoai":  # gpt-oss's own `hidden_act` says silu
        alpha, beta = text.get("swiglu_alpha", SWIGLU_OAI.alpha), text.get("swiglu_beta", SWIGLU_OAI.beta)
        return Activation(alpha=alpha, beta=beta, limit=limit or SWIGLU_OAI.limit)
    if str(name).lower() not in _FUNCTIONS or any(text.get("swiglu_limits") or ()):
        raise CheckpointError(
            f"The experts' activation ({name}) cannot be told from this config; fp4_moe knows "
            f"{', '.join(_FUNCTIONS)} and swigluoai, with one limit for all layers. Pass activation= to load_experts."
        )
    return Activation(
        _FUNCTIONS[name.lower()],
        gated,
        limit=limit,
        gate_cap=text.get("activation_situ_beta"),
        up_cap=text.get("activation_situ_linear_beta"),
    )
