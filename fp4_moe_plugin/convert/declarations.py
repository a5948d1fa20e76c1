"""The result's config, and what becomes of the source's quantization settings: carried over, replaced or refused."""

import re
from dataclasses import dataclass
from typing import Any

from fp4_moe_plugin.checkpoint.dialects.base import Json
from fp4_moe_plugin.checkpoint.dialects.writable import Contents, WritableDialect
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.errors import CheckpointError

# These describe the source's weight files, which the result does not have.
_ABOUT_THE_WEIGHTS = ("quantization_config", "compression_config", "fp4_moe", "transformers_weights")
# Transformers would leave these experts random. It alone reads this key, as the name of the file with the weights, and
# it stops with an error that quotes a name which is none.
_NOT_FOR_TRANSFORMERS = "none, since Transformers cannot read FP4 experts. Use fp4_moe_plugin.load_model(MODEL)"
_CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quant_config", "kv_cache_dtype")
_CHANGES_THE_MODEL = re.compile("kv_?cache|transform_|rotat|hadamard|sparsity|pre_quant")
_FOLDED = ("weight_input", "weight_output")
_REMEDY = "Convert from the 16-bit original."


@dataclass(frozen=True)
class SourceSettings:
    """The source's quantization settings.

    carried: those that still hold, as the result's dialect writes them.
    replaced: the names of those that described the old weights.
    """

    carried: Json
    replaced: list[str]


def carry_over(source: Checkpoint, dialect: WritableDialect) -> SourceSettings:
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
    replaced = set(settings)
    if "fp4_moe" in source.config:
        replaced.add("fp4_moe")
    return SourceSettings(carried, sorted(replaced))


def result_configs(source: Json, dialect: WritableDialect, contents: Contents, activations: str) -> dict[str, Json]:
    """The result's config files by name, with config.json last. `source` is the source's config.json."""
    config = _without_quantization(source)
    config["quantization_config"] = dialect.write(contents)
    declared = "nvfp4" if contents.has_input_scales else "bf16"
    if activations != declared:  # only the plugin follows this key
        config["fp4_moe"] = {"activations": activations}
    if not dialect.transformers_reads:
        config["transformers_weights"] = _NOT_FOR_TRANSFORMERS
    return dialect.extra_configs(contents) | {"config.json": config}


def _without_quantization(config: Json) -> Json:
    return {
        key: _without_quantization(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _ABOUT_THE_WEIGHTS
    }


def _kv_cache(key: str, cache: object, dialect: WritableDialect) -> Json:
    """The settings that declare the source's KV cache. Its scales are tensors, and are copied like any other."""
    if str(cache).lower() in ("none", "auto"):
        return {}
    settings = dialect.declare_kv_cache(key, cache)
    if settings is None:
        raise CheckpointError(
            f"The source's {key} cannot be declared in the {dialect.name} dialect. Give the source's own dialect as "
            "--dialect, or convert from the 16-bit original."
        )
    return settings


def _require_folded(transforms: Any, dialect: WritableDialect) -> None:
    """Refuses all but rotations that are folded into the weights, which need nothing of an engine."""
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
    if not dialect.declares_transforms:
        raise CheckpointError(
            f"The source's transform_config cannot be declared in the {dialect.name} dialect. Leave out --dialect."
        )
