"""NVIDIA ModelOpt: `NVFP4`, `W4A16_NVFP4`, and `MIXED_PRECISION` with those on the experts."""

from collections.abc import Mapping
from typing import ClassVar

from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_plugin.checkpoint.dialects.base import Json, Meaning, Role, Scheme, Schemes, is_routed_expert, layer_key
from fp4_moe_plugin.checkpoint.dialects.exclusions import patterns_to_exclude
from fp4_moe_plugin.checkpoint.dialects.writable import FP8_CACHE, Contents, WritableDialect, is_fp8_cache

_ALGORITHMS = {
    "NVFP4": Scheme(weights="nvfp4", activations="nvfp4"),
    "W4A16_NVFP4": Scheme(weights="nvfp4", activations="bf16"),
}


class ModelOpt(WritableDialect):
    name = "modelopt"
    suffixes: ClassVar[Mapping[str, Meaning]] = {
        "weight": Meaning(Role.CODES),
        "weight_scale": Meaning(Role.SCALES),
        "weight_scale_2": Meaning(Role.GLOBAL),
        "input_scale": Meaning(Role.INPUT),
    }

    def read(self, quantization: Json, model: Json) -> Schemes:
        settings = quantization.get("quantization", quantization)  # hf_quant_config.json nests them
        # The list of layers comes first, since `config_groups` can claim activations that were not quantized.
        listed: Schemes = {}
        for name, entry in (settings.get("quantized_layers") or {}).items():
            if is_routed_expert(name) and (scheme := _scheme(entry.get("quant_algo"))):
                listed[layer_key(name)] = scheme
        general = _scheme(settings.get("moe_quant_algo")) or _scheme(settings.get("quant_algo"))
        if listed or general is None:
            return listed
        groups = (settings.get("config_groups") or {}).values()
        if groups and not any(group.get("input_activations") for group in groups):
            return {None: _ALGORITHMS["W4A16_NVFP4"]}
        return {None: general}

    def write(self, contents: Contents) -> Json:
        excluded = patterns_to_exclude(contents.modules, contents.model_type)
        return {"quant_method": self.name, **_shared_settings(contents), "ignore": excluded} | contents.carried

    def extra_configs(self, contents: Contents) -> dict[str, Json]:
        excluded = patterns_to_exclude(contents.modules, contents.model_type)
        return {"hf_quant_config.json": {"quantization": {**_shared_settings(contents), "exclude_modules": excluded}}}

    def declare_kv_cache(self, key: str, cache: object) -> Json | None:
        if is_fp8_cache(cache):
            return {"kv_cache_scheme": FP8_CACHE, "kv_cache_quant_algo": "FP8"}
        return {key: cache} if key == "kv_cache_quant_algo" else None


def _scheme(algorithm: object) -> Scheme | None:
    return _ALGORITHMS.get(str(algorithm).upper())


def _shared_settings(contents: Contents) -> Json:
    """Those that go in both config.json and hf_quant_config.json."""
    return {
        "quant_algo": "NVFP4" if contents.has_input_scales else "W4A16_NVFP4",
        "kv_cache_quant_algo": contents.carried.get("kv_cache_quant_algo"),
        "group_size": FORMATS["nvfp4"].block,
    }
