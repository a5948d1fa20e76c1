"""compressed-tensors, as llm-compressor writes it: `nvfp4-pack-quantized` and `mxfp4-pack-quantized`."""

import re
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from fp4_moe_kernels import Quantized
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
from fp4_moe_plugin.checkpoint.dialects.exclusions import all_but_the_targets, names_to_ignore
from fp4_moe_plugin.checkpoint.dialects.writable import FP8_CACHE, Contents, WritableDialect, is_fp8_cache
from fp4_moe_plugin.checkpoint.layout import LayerLayout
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

        def fp8(targets: list[str], has_fp8_inputs: bool) -> QuantizationScheme:
            common = {"num_bits": 8, "type": "float", "symmetric": True}
            inputs = QuantizationArgs(**common, strategy="token", dynamic=True) if has_fp8_inputs else None
            weights = QuantizationArgs(**common, strategy="channel", dynamic=False)
            return QuantizationScheme(
                targets=targets, format="float-quantized", weights=weights, input_activations=inputs
            )

        modules = contents.modules
        packing = f"{contents.format}-pack-quantized"
        groups = {
            "experts": QuantizationScheme(
                targets=[_experts_of(modules.converted) if modules.fp8_layers else r"re:.*\.experts\..*"],
                format=packing,
                weights=fp4(dynamic=False),
                input_activations=fp4(dynamic="local") if contents.has_input_scales else None,
            )
        }
        if modules.fp8_layers:  # vLLM has no FP8 experts with 16-bit inputs
            groups["fp8_experts"] = fp8([_experts_of(modules.fp8_layers)], has_fp8_inputs=True)
        if modules.fp8_linears:
            groups["fp8_linears"] = fp8(sorted(modules.fp8_linears), has_fp8_inputs=False)
        config = QuantizationConfig(
            quant_method=self.name,
            format=packing if len(groups) == 1 else "mixed-precision",
            quantization_status="compressed",
            config_groups=groups,
            ignore=[*names_to_ignore(modules, contents.model_type), all_but_the_targets(modules)],
        )
        # Unset fields are left out, so that the library's older releases do not meet a field that they lack.
        return config.model_dump(mode="json", exclude_unset=True) | contents.carried

    def matrix_tensors(self, matrix: Quantized, input_scale: Tensor | None = None) -> dict[str, Tensor]:
        if matrix.format.name != "fp8":
            return super().matrix_tensors(matrix, input_scale)
        assert matrix.row_scales is not None
        return {"weight": matrix.data.view(torch.float8_e4m3fn), "weight_scale": matrix.row_scales[:, None]}

    def declare_kv_cache(self, key: str, cache: object) -> Json | None:
        if isinstance(cache, dict) and "strategy" in cache:  # already in this dialect
            return {"kv_cache_scheme": cache}
        return {"kv_cache_scheme": FP8_CACHE} if is_fp8_cache(cache) else None


def _experts_of(layouts: list[LayerLayout]) -> str:
    """A target for these layers' experts. It goes by their numbers, since engines rename the modules between."""
    keys = (layer_key(layout.name) for layout in layouts)
    numbers = "|".join(str(key.number) for key in keys if key)
    return rf"re:.*\.({numbers})\.(.*\.)?experts\..*"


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
