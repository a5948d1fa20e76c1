"""The tensors and the config that the converter writes, in each dialect."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fp4_moe_kernels import Quantized
from fp4_moe_plugin.checkpoint.dialects.base import Json
from fp4_moe_plugin.convert.declarations import without_quantization
from fp4_moe_plugin.convert.exclusions import Modules, names_to_ignore, patterns_to_exclude
from fp4_moe_plugin.convert.settings import Settings
from fp4_moe_plugin.loading.collector import LayerLayout
from fp4_moe_plugin.rounding.search import WEIGHT_FORMATS, as_compressed_tensors


@dataclass(frozen=True)
class ConvertedExpert:
    """By projection. `input_scales` are FP32 scalars, the encode multipliers of static NVFP4."""

    weights: dict[str, Quantized]
    biases: dict[str, Tensor]
    input_scales: dict[str, Tensor] = field(default_factory=dict)


# Each expert in turn: its original matrices, and what they became.
Rounded = Iterable[tuple[dict[str, Tensor], ConvertedExpert]]


def expert_tensors(
    dialect: str, layout: LayerLayout, expert: int, converted: ConvertedExpert
) -> Iterator[tuple[str, Tensor]]:
    """In the gpt-oss dialect each is the expert's slice of a tensor that all experts share."""
    if dialect == "gpt-oss":
        yield from _gpt_oss_tensors(layout, converted)
        return
    for projection, q in converted.weights.items():
        tensors = as_compressed_tensors(q)
        if projection in converted.input_scales:
            tensors["input_global_scale"] = converted.input_scales[projection].reshape(1)
        if dialect == "modelopt":
            tensors = dict(_as_modelopt(suffix, tensor) for suffix, tensor in tensors.items())
        if projection in converted.biases:
            tensors["bias"] = converted.biases[projection]
        yield from ((layout.label(projection, expert, suffix), tensor) for suffix, tensor in tensors.items())


def _as_modelopt(suffix: str, tensor: Tensor) -> tuple[str, Tensor]:
    scalars = {"weight_global_scale": "weight_scale_2", "input_global_scale": "input_scale"}
    if suffix in scalars:
        return scalars[suffix], tensor.reciprocal().reshape(())
    return suffix.removesuffix("_packed"), tensor


def _gpt_oss_tensors(layout: LayerLayout, converted: ConvertedExpert) -> Iterator[tuple[str, Tensor]]:
    for stored, projections in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
        parts = [as_compressed_tensors(converted.weights[projection]) for projection in projections]
        for suffix, tensors in (
            ("blocks", [part["weight_packed"].unflatten(1, (-1, 16)) for part in parts]),
            ("scales", [part["weight_scale"] for part in parts]),
            ("bias", [converted.biases[projection] for projection in projections]),
        ):
            yield f"{layout.name}.{stored}_{suffix}", torch.stack(tensors, dim=1).flatten(0, 1)


def layer_outline(settings: Settings, layout: LayerLayout, bias_types: dict[str, torch.dtype]) -> dict[str, Tensor]:
    """Every tensor of a converted layer, on the meta device."""
    format, weights = WEIGHT_FORMATS[settings.format], {}
    with torch.device("meta"):
        scalar = torch.empty((), dtype=torch.float32)
        for projection in layout.projections:
            n, k = layout.sizes(projection)
            codes, scales = (torch.empty(n, k // width, dtype=torch.uint8) for width in (2, format.block))
            weights[projection] = Quantized(format, codes, scales, None, scalar if format.row_scale else None)
        biases = {p: torch.empty(layout.sizes(p)[0], dtype=dtype) for p, dtype in bias_types.items()}
    sample = ConvertedExpert(weights, biases, dict.fromkeys(weights if settings.has_input_scales else (), scalar))
    first = dict(expert_tensors(settings.dialect, layout, 0, sample))
    if settings.dialect == "gpt-oss":
        return {name: tensor.expand(layout.num_experts, *tensor.shape) for name, tensor in first.items()}
    return {
        name.replace(f"{layout.name}.0.", f"{layout.name}.{expert}."): tensor
        for expert in range(layout.num_experts)
        for name, tensor in first.items()
    }


def configs(source: Json, settings: Settings, carried: Json, modules: Modules) -> dict[str, Json]:
    """By file name, with config.json last. `carried` are the source's declarations that still hold.

    Without input scales the config declares weights alone, since stock vLLM would read those from uninitialized
    memory. Activations that it does not declare go under "fp4_moe", which only the plugin follows.
    """
    config = without_quantization(source)
    model_type = str(source.get("model_type"))
    files = {}
    if settings.dialect == "gpt-oss":
        quantization: Json = {"quant_method": "mxfp4", "modules_to_not_convert": names_to_ignore(modules, model_type)}
    elif settings.dialect == "modelopt":
        common: Json = {
            "quant_algo": "NVFP4" if settings.has_input_scales else "W4A16_NVFP4",
            "kv_cache_quant_algo": carried.get("kv_cache_quant_algo"),
            "group_size": 16,
        }
        excluded = patterns_to_exclude(modules, model_type)
        quantization = {"quant_method": "modelopt", **common, "ignore": excluded}
        files["hf_quant_config.json"] = {"quantization": {**common, "exclude_modules": excluded}}
    else:
        quantization = _compressed_tensors_config(settings, names_to_ignore(modules, model_type))
    config["quantization_config"] = quantization | carried
    if settings.activations != ("nvfp4" if settings.has_input_scales else "bf16"):
        config["fp4_moe"] = {"activations": settings.activations}
    return files | {"config.json": config}


def _compressed_tensors_config(settings: Settings, kept: list[str]) -> Json:
    is_nvfp4, packing = settings.format == "nvfp4", f"{settings.format}-pack-quantized"
    arguments = {
        "num_bits": 4,
        "type": "float",
        "symmetric": True,
        "strategy": "tensor_group" if is_nvfp4 else "group",
        "group_size": WEIGHT_FORMATS[settings.format].block,
        "scale_dtype": "torch.float8_e4m3fn" if is_nvfp4 else "torch.uint8",
    }
    group = {
        "targets": [r"re:.*\.experts\..*"],
        "format": packing,
        "weights": arguments | {"dynamic": False},
        "input_activations": arguments | {"dynamic": "local"} if settings.has_input_scales else None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": packing,
        "quantization_status": "compressed",
        "config_groups": {"experts": group},
        "ignore": kept,
    }
