"""Giving the FP4 experts to the plugin, and every other quantized layer to SGLang's own method for the checkpoint."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from sglang.srt.platforms import current_platform
from sglang.srt.runtime_context import get_model

from fp4_moe_plugin.errors import CheckpointError, InputError
from fp4_moe_plugin.serving.cpu import is_switched_on
from fp4_moe_plugin.serving.sglang import NAME
from fp4_moe_plugin.serving.sglang.contents import Contents, read_contents
from fp4_moe_plugin.serving.sglang.method import DenseMoeMethod, Fp4MoeMethod
from fp4_moe_plugin.serving.sglang.options import Overrides, read_overrides


@dataclass(frozen=True)
class Takeover:
    """What the plugin knows of a model before any layer exists.

    on_cpu: SGLang has no kernels there, so all but FP4 experts are decoded to 16 bits as they load.
    """

    contents: Contents
    overrides: Overrides
    on_cpu: bool

    def __deepcopy__(self, _memo: Any) -> "Takeover":
        return self  # model code copies its config, and nothing here changes


class ExpertsOnlyConfig(QuantizationConfig):
    """Stands in for SGLang's own config where that has nothing to do."""

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ExpertsOnlyConfig":
        return cls()

    def get_scaled_act_names(self) -> list[str]:
        return []

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


def take_over(model_config: Any, load_config: Any, build_native_config: Callable[[], Any]) -> Any:
    """The model's quantization config, with a `Takeover` as its attribute `fp4_moe`."""
    on_cpu = is_switched_on()
    if not on_cpu and not current_platform.is_cuda():
        raise InputError("In SGLang, fp4_moe needs an NVIDIA GPU, or its own CPU platform: set FP4_MOE_CPU=1.")
    overrides = read_overrides(get_model().json_model_override_args)
    contents = read_contents(model_config, load_config, overrides.config)
    _refuse_online_transforms(contents)
    if contents.quantizes_more_than_fp4_experts and not on_cpu:
        config = build_native_config()
        config = getattr(config, "mx_delegate", None) or config  # AutoRound's own config serves only Intel's GPUs
    else:
        config = ExpertsOnlyConfig()
    config.fp4_moe = Takeover(contents, overrides, on_cpu)
    config.__class__ = _taken_over(config.__class__)
    return config


def _refuse_online_transforms(contents: Contents) -> None:
    groups = (contents.quantization.get("transform_config") or {}).get("config_groups") or {}
    for name, group in groups.items():
        if any(use.get("location") in ("input", "output") for use in group.get("apply", ())):
            raise CheckpointError(
                f"The transform {name!r} rotates activations at run time, which SGLang does not do. "
                "Serve this model with vLLM."
            )


@functools.cache
def _taken_over(native: Any) -> type:
    """A subclass of one of SGLang's configs, under the same name, since model code tests the class and the name."""

    class TakenOver(native):
        def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
            return _method_for(layer, prefix, self.fp4_moe, functools.partial(super().get_quant_method, layer, prefix))

        def can_fuse_shared_expert(self) -> bool:
            return False

    TakenOver.__name__ = native.__name__
    return TakenOver


def _method_for(layer: Any, prefix: str, takeover: Takeover, native_method: Callable[[], Any]) -> Any:
    """The tensors decide, since an ignore list may not have SGLang's names for the modules. None means unquantized."""
    contents = takeover.contents
    if isinstance(layer, FusedMoE):
        stored = contents.stored_layer(prefix, layer.layer_id)
        if stored is None or contents.is_served(stored):
            return Fp4MoeMethod(layer, stored, contents.declaration, takeover.overrides.options)
        if takeover.on_cpu:
            return DenseMoeMethod()
        if not stored.is_quantized:
            return None
    elif not contents.has_quantized_linear_layers:
        if isinstance(layer, LinearBase):
            return UnquantizedLinearMethod()
        if isinstance(layer, VocabParallelEmbedding):
            return None
    return native_method()
