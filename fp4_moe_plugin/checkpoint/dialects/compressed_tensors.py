"""compressed-tensors, as llm-compressor writes it: `nvfp4-pack-quantized` and `mxfp4-pack-quantized`."""

import re
from collections.abc import Mapping
from typing import ClassVar

import torch

from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_plugin.checkpoint.dialects.base import (
    Json,
    Meaning,
    Role,
    Scheme,
    Schemes,
    float_format,
    is_routed_expert,
    layer_key,
    method_of,
)
from fp4_moe_plugin.checkpoint.dialects.exclusions import ALL_BUT_THE_EXPERTS, names_to_ignore
from fp4_moe_plugin.checkpoint.dialects.writable import FP8_CACHE, Contents, WritableDialect, is_fp8_cache
from fp4_moe_plugin.errors import CheckpointError


class CompressedTensors(WritableDialect):
    name = "compressed-tensors"
    suffixes: ClassVar[Mapping[str, Meaning]] = {
        "weight_packed": Meaning(Role.CODES),
        "weight_scale": Meaning(Role.SCALES),
        "weight_global_scale": Meaning(Role.GLOBAL, divides=True),
        "input_global_scale": Meaning(Role.INPUT, divides=True),
        "weight_shape": Meaning(Role.UNUSED),
    }
    scalar_shape = (1,)
    declares_transforms = True

    def read(self, quantization: Json, model: Json) -> Schemes:
        # Plain JSON is read, since the library's classes refuse settings that its other releases wrote.
        if method_of(quantization).replace("_", "-") != self.name:
            return {}
        general: Schemes = {}
        specific: Schemes = {}
        for group in (quantization.get("config_groups") or {}).values():
            weights = _format(group.get("weights"))
            if weights not in ("nvfp4", "mxfp4"):
                continue
            scheme = Scheme(weights=weights, activations=_format(group.get("input_activations")) or "bf16")
            general.setdefault(None, scheme)  # its pattern may reach the experts without naming them
            for target in group.get("targets", ()):
                if is_routed_expert(target):
                    specific[layer_key(target.replace("\\.", "."))] = scheme
                elif target == "Linear":
                    general[None] = scheme
        if general:
            _refuse_online_transforms(quantization)
        return general | specific

    def write(self, contents: Contents) -> Json:
        # The library imports Transformers, which takes seconds, and only the converter needs it.
        from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

        def fp4(dynamic: bool | str) -> QuantizationArgs:
            is_nvfp4 = contents.format == "nvfp4"
            return QuantizationArgs(
                num_bits=4,
                type="float",
                symmetric=True,
                strategy="tensor_group" if is_nvfp4 else "group",
                group_size=FORMATS[contents.format].block,
                scale_dtype=torch.float8_e4m3fn if is_nvfp4 else torch.uint8,
                dynamic=dynamic,
            )

        packing = f"{contents.format}-pack-quantized"
        experts = QuantizationScheme(
            targets=[r"re:.*\.experts\..*"],
            format=packing,
            weights=fp4(dynamic=False),
            input_activations=fp4(dynamic="local") if contents.has_input_scales else None,
        )
        config = QuantizationConfig(
            quant_method=self.name,
            format=packing,
            quantization_status="compressed",
            config_groups={"experts": experts},
            ignore=[*names_to_ignore(contents.modules, contents.model_type), ALL_BUT_THE_EXPERTS],
        )
        # Unset fields are left out, so that the library's older releases do not meet a field that they lack.
        return config.model_dump(mode="json", exclude_unset=True) | contents.carried

    def declare_kv_cache(self, key: str, cache: object) -> Json | None:
        if isinstance(cache, dict) and "strategy" in cache:  # already in this dialect
            return {"kv_cache_scheme": cache}
        return {"kv_cache_scheme": FP8_CACHE} if is_fp8_cache(cache) else None


def _format(arguments: Json | None) -> str | None:
    if not arguments or str(arguments.get("type")).lower() != "float":
        return None
    return float_format(arguments.get("num_bits"), arguments.get("group_size"))


def _refuse_online_transforms(quantization: Json) -> None:
    groups = (quantization.get("transform_config") or {}).get("config_groups") or {}
    for name, group in groups.items():
        for use in group.get("apply", ()):
            targets = use.get("targets", ())
            targets = [targets] if isinstance(targets, str) else targets
            reaches_experts = any(re.search(r"^Linear$|experts|(gate|up|down)_proj", t) for t in targets)
            if reaches_experts and use.get("location") in ("input", "output"):
                raise CheckpointError(
                    f"The transform {name!r} rotates the experts' activations at run time, which fp4_moe "
                    "does not do. Use a checkpoint whose rotations are folded into its weights."
                )
