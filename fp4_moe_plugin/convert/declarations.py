"""What the source's config declares about quantization: carried over, replaced, or refused."""

import re
from dataclasses import dataclass
from typing import Any

from fp4_moe_plugin.checkpoint.dialects.base import Json
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.errors import CheckpointError

# These describe the source's weight files, which the result does not have.
_ABOUT_THE_WEIGHTS = ("quantization_config", "compression_config", "fp4_moe", "transformers_weights")
_FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
_CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quant_config", "kv_cache_dtype")
_CHANGES_THE_MODEL = re.compile("kv_?cache|transform_|rotat|hadamard|sparsity|pre_quant")
_FOLDED = ("weight_input", "weight_output")
_REMEDY = "Convert from the 16-bit original."


@dataclass(frozen=True)
class Declarations:
    """`carried` goes into the new quantization config. `replaced` names the settings that described the old weights."""

    carried: Json
    replaced: list[str]


def carry_over(source: Checkpoint, dialect: str) -> Declarations:
    quantization = source.quantization or {}
    settings = {key: value for key, value in quantization.get("quantization", quantization).items() if value}
    carried: Json = {}
    caches = {key: settings.pop(key) for key in _CACHE_KEYS if key in settings}
    for key, cache in caches.items():
        carried = _kv_cache(key, cache, dialect) | carried
    transforms = settings.pop("transform_config", None)
    if transforms:
        _require_folded(transforms, dialect)
        carried["transform_config"] = transforms
    for key, value in settings.items():
        is_rotation = key == "algo_config" and "rotation" in str(value)  # Quark's
        if is_rotation or _CHANGES_THE_MODEL.search(key):
            raise CheckpointError(f"The source declares {key}, which cannot be carried over. {_REMEDY}")
    return Declarations(carried, sorted({*settings, *source.config.keys() & {"fp4_moe"}}))


def without_quantization(config: Json) -> Json:
    return {
        key: without_quantization(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _ABOUT_THE_WEIGHTS
    }


def _kv_cache(key: str, cache: Any, dialect: str) -> Json:
    """The cache's scales are tensors, and are copied. FP8 with one fixed scale can be said in either dialect."""
    if str(cache).lower() in ("none", "auto"):
        return {}
    if dialect == "compressed-tensors" and isinstance(cache, dict) and "strategy" in cache:
        return {"kv_cache_scheme": cache}
    if isinstance(cache, dict):
        is_fp8 = "num_bits" in cache and all(cache.get(name, value) == value for name, value in _FP8_CACHE.items())
    else:
        is_fp8 = str(cache).lower() in ("fp8", "fp8_e4m3")
    if is_fp8 and dialect == "compressed-tensors":
        return {"kv_cache_scheme": _FP8_CACHE}
    if is_fp8 and dialect == "modelopt":
        return {"kv_cache_scheme": _FP8_CACHE, "kv_cache_quant_algo": "FP8"}
    if dialect == "modelopt" and key == "kv_cache_quant_algo":
        return {key: cache}
    raise CheckpointError(
        f"The source's {key} cannot be declared in the {dialect} dialect. Give the source's own dialect as "
        "--dialect, or convert from the 16-bit original."
    )


def _require_folded(transforms: Any, dialect: str) -> None:
    """A rotation that is part of the weights needs nothing of an engine."""
    try:
        locations = {use["location"] for group in transforms["config_groups"].values() for use in group["apply"]}
    except (AttributeError, KeyError, TypeError):
        raise CheckpointError(
            f"The source's transform_config is not laid out as compressed-tensors writes it. {_REMEDY}"
        ) from None
    if not locations.issubset(_FOLDED):
        raise CheckpointError(
            f"The source's transform_config rotates activations at run time, which cannot be carried over. {_REMEDY}"
        )
    if dialect != "compressed-tensors":
        raise CheckpointError(
            f"The source's transform_config cannot be declared in the {dialect} dialect. Leave out --dialect."
        )
