"""What a model's config says about its experts. Where the tensors say otherwise, they decide."""

import json
import re
from dataclasses import dataclass, replace

import torch

from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_plugin.checkpoint.dialects.auto_round import AutoRound
from fp4_moe_plugin.checkpoint.dialects.base import Dialect, Json, Scheme, Schemes, layer_key
from fp4_moe_plugin.checkpoint.dialects.compressed_tensors import CompressedTensors
from fp4_moe_plugin.checkpoint.dialects.deepseek import DeepSeek
from fp4_moe_plugin.checkpoint.dialects.gpt_oss import GptOss
from fp4_moe_plugin.checkpoint.dialects.modelopt import ModelOpt
from fp4_moe_plugin.checkpoint.dialects.quark import Quark
from fp4_moe_plugin.checkpoint.dialects.writable import WritableDialect
from fp4_moe_plugin.errors import CheckpointError

# ModelOpt goes before DeepSeek, whose config it keeps when it requantizes that model.
DIALECTS = (CompressedTensors(), Quark(), AutoRound(), GptOss(), ModelOpt(), DeepSeek())
WRITABLE_DIALECTS = {dialect.name: dialect for dialect in DIALECTS if isinstance(dialect, WritableDialect)}
SUFFIXES = {suffix: meaning for dialect in DIALECTS for suffix, meaning in dialect.suffixes.items()}

_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k")
_MOST_LAYERS = 4096


@dataclass(frozen=True)
class _Expected:
    """The types that some of a config's settings may have."""

    wording: str
    types: tuple[type, ...]
    keys: tuple[str, ...]


_EXPECTED = (
    _Expected("an object", types=(dict,), keys=("text_config", "quantization_config", "compression_config")),
    _Expected("a whole number", types=(int,), keys=("num_hidden_layers", "hidden_size", "vocab_size")),
    # Some families give these for each layer or modality, as a list.
    _Expected("a whole number", types=(int, list), keys=(*_EXPERT_COUNTS, *_TOP_K)),
    _Expected("a number", types=(int, float), keys=("max_position_embeddings", "swiglu_limit")),
    _Expected("a list", types=(list,), keys=("swiglu_limits", "architectures")),
    _Expected("a string", types=(str,), keys=("model_type",)),
)


@dataclass(frozen=True)
class Declaration:
    """What a config declares for the experts.

    dialect: None for an unquantized checkpoint, whose experts become NVFP4 as they load.
    """

    dialect: Dialect | None
    schemes: Schemes

    def scheme(self, layer: str) -> Scheme:
        """The scheme of the FP4 layer with this name. One that the config does not list is taken as weight-only."""
        scheme = self.schemes.get(layer_key(layer)) or self.schemes.get(None)
        return scheme or replace(next(iter(self.schemes.values())), activations="bf16")


def check_types(config: Json) -> None:
    """Refuses a setting that was edited into the wrong type."""
    for expected in _EXPECTED:
        for key in expected.keys:
            value = config.get(key)
            is_negative = type(value) is int and value < 0
            if value is not None and (type(value) not in expected.types or is_negative):
                shown = json.dumps(value)[:60]
                raise CheckpointError(f'config.json has "{key}": {shown}, not {expected.wording}. Correct it.')
    if (config.get("num_hidden_layers") or 0) > _MOST_LAYERS:
        raise CheckpointError(f'config.json has "num_hidden_layers" above the limit of {_MOST_LAYERS}. Correct it.')
    if config.get("text_config"):
        check_types(config["text_config"])


def text_config(config: Json) -> Json:
    """The text model's settings, which a multimodal config nests, over the outer ones."""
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
    if quantization:
        declaration = _read_declaration(config, quantization)
    else:
        declaration = Declaration(dialect=None, schemes={None: Scheme(weights="nvfp4", activations="bf16")})
    if own := config.get("fp4_moe"):
        activations = own.get("activations") if isinstance(own, dict) else None
        if activations not in tuple(FORMATS):
            raise CheckpointError(
                f'config.json has "fp4_moe": {json.dumps(own)}, but its "activations" must be one of: '
                f"{', '.join(FORMATS)}."
            )
        schemes = {key: replace(scheme, activations=activations) for key, scheme in declaration.schemes.items()}
        return replace(declaration, schemes=schemes)
    return declaration


def _read_declaration(config: Json, quantization: Json) -> Declaration:
    for dialect in DIALECTS:
        try:
            schemes = dialect.read(quantization, text_config(config))
        except (AttributeError, TypeError) as error:
            raise CheckpointError(
                f"The quantization config is not laid out as {dialect.name} writes it ({error}). "
                "Restore the model's own config."
            ) from error
        if schemes:
            return Declaration(dialect, schemes)
    method = quantization.get("quant_method") or "an unnamed method"
    raise CheckpointError(
        f"The checkpoint is quantized with {method}, and its config declares no NVFP4 or MXFP4 experts. "
        "Serve it without fp4_moe, or make FP4 experts from a 16-bit or FP8 model with `fp4-moe convert`."
    )


def has_experts(config: Json) -> bool:
    """Whether any setting counts experts. Families spell that in many ways, and nest it."""
    for key, value in config.items():
        if not isinstance(key, str) or key == "fp4_moe" or "quant" in key:
            continue
        if isinstance(value, dict):
            if has_experts(value):
                return True
        elif value and re.search("expert|moe", key):
            return True
    return False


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
