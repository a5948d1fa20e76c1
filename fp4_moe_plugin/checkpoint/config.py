"""What a model's config says about its experts. Where the tensors say otherwise, they decide."""

import json
import re
from dataclasses import dataclass, replace

import torch

from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_plugin.checkpoint.dialects import auto_round, compressed_tensors, deepseek, gpt_oss, modelopt, quark
from fp4_moe_plugin.checkpoint.dialects.base import Dialect, Json, Scheme, Schemes, layer_key
from fp4_moe_plugin.errors import CheckpointError

# ModelOpt goes before DeepSeek, whose config it keeps when it requantizes that model.
DIALECTS = tuple(module.DIALECT for module in (compressed_tensors, quark, auto_round, gpt_oss, modelopt, deepseek))
SUFFIXES = {suffix: meaning for dialect in DIALECTS for suffix, meaning in dialect.suffixes.items()}

_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k")
_MOST_LAYERS = 4096
# The types of the settings that are read here. Some families give a size for each layer or modality, as a list.
_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(("text_config", "quantization_config", "compression_config"), ((dict,), "an object")),
    **dict.fromkeys(("num_hidden_layers", "hidden_size", "vocab_size"), ((int,), "a whole number")),
    **dict.fromkeys((*_EXPERT_COUNTS, *_TOP_K), ((int, list), "a whole number")),
    "max_position_embeddings": ((int, float), "a number"),
    "swiglu_limit": ((int, float), "a number"),
    "swiglu_limits": ((list,), "a list"),
    "architectures": ((list,), "a list"),
    "model_type": ((str,), "a string"),
}


@dataclass(frozen=True)
class Declaration:
    """`dialect` is None for an unquantized checkpoint, whose experts become NVFP4 as they load."""

    dialect: Dialect | None
    schemes: Schemes

    def scheme(self, layer: str) -> Scheme:
        """For a layer that holds FP4 tensors. If the config does not list it, it is taken as weight-only."""
        scheme = self.schemes.get(layer_key(layer)) or self.schemes.get(None)
        return scheme or replace(next(iter(self.schemes.values())), activations="bf16")


def check_types(config: Json) -> None:
    """Refuses a setting that was edited into the wrong type."""
    for key, (types, wanted) in _TYPES.items():
        value = config.get(key)
        if value is not None and (type(value) not in types or (type(value) is int and value < 0)):
            raise CheckpointError(f'config.json has "{key}": {json.dumps(value)[:60]}, not {wanted}. Correct it.')
    if (config.get("num_hidden_layers") or 0) > _MOST_LAYERS:
        raise CheckpointError(f'config.json has "num_hidden_layers" above the limit of {_MOST_LAYERS}. Correct it.')
    if config.get("text_config"):
        check_types(config["text_config"])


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
    schemes: Schemes = {None: Scheme("nvfp4", "bf16")}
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
    return next((text[key] for key in _TOP_K if isinstance(text.get(key), int)), None)


def dtype_of(config: Json) -> torch.dtype:
    """The 16-bit type that the model runs in."""
    text = text_config(config)
    return torch.float16 if (text.get("dtype") or text.get("torch_dtype")) == "float16" else torch.bfloat16


def is_gpt_oss(config: Json) -> bool:
    return config.get("model_type") == "gpt_oss"


def weights_inputs(config: Json) -> bool:
    """Whether the router's weight scales an expert's input instead of its output."""
    return str(config.get("model_type")).startswith("llama4")
