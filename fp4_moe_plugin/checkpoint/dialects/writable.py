"""What a dialect must add so that the converter can write it."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from fp4_moe_kernels import Quantized
from fp4_moe_plugin.checkpoint.dialects.base import Dialect, Json, Role
from fp4_moe_plugin.checkpoint.dialects.exclusions import Modules
from fp4_moe_plugin.checkpoint.layout import LayerLayout

# An FP8 KV cache with one fixed scale, as both compressed-tensors and ModelOpt declare it.
FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}


@dataclass(frozen=True)
class ConvertedExpert:
    """One expert in FP4. Each field is keyed by projection: "gate", "up" or "down".

    weights: [outputs, inputs]. biases: [outputs], or none.
    input_scales: FP32 scalars that static NVFP4 multiplies the inputs by, or none.
    """

    weights: dict[str, Quantized]
    biases: dict[str, Tensor]
    input_scales: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Contents:
    """What a converted checkpoint holds, for its config to declare.

    format: "nvfp4" or "mxfp4".
    has_input_scales: if not, only weights may be declared: stock vLLM would read the scales from uninitialized memory.
    carried: the source's settings that still hold, already in this dialect.
    """

    format: str
    has_input_scales: bool
    model_type: str
    modules: Modules
    carried: Json


class WritableDialect(Dialect):
    scalar_shape: ClassVar[tuple[int, ...]] = ()  # of a global or input scale
    declares_transforms: ClassVar[bool] = False  # whether its config can hold a `transform_config`
    transformers_reads: ClassVar[bool] = False  # whether plain `from_pretrained` gets its experts right

    @abstractmethod
    def write(self, contents: Contents) -> Json:
        """The `quantization_config` of config.json."""

    def extra_configs(self, contents: Contents) -> dict[str, Json]:
        """Any config files beside config.json, by file name."""
        return {}

    def declare_kv_cache(self, key: str, cache: object) -> Json | None:
        """A source's setting `key: cache` as settings of this dialect, or None if it has no such settings."""
        return None

    def expert_tensors(self, layout: LayerLayout, expert: int, converted: ConvertedExpert) -> dict[str, Tensor]:
        """One expert's tensors, by their names in the checkpoint."""
        named: dict[str, Tensor] = {}
        for projection, matrix in converted.weights.items():
            tensors = self.matrix_tensors(matrix, converted.input_scales.get(projection))
            if projection in converted.biases:
                tensors["bias"] = converted.biases[projection]
            named |= {layout.label(projection, expert, suffix): tensor for suffix, tensor in tensors.items()}
        return named

    def layer_outline(self, layout: LayerLayout, sample: ConvertedExpert) -> dict[str, Tensor]:
        """The names, shapes and types of a layer's tensors, given one expert on the meta device."""
        first = self.expert_tensors(layout, 0, sample)
        return {
            name.replace(f"{layout.name}.0.", f"{layout.name}.{expert}."): tensor
            for expert in range(layout.num_experts)
            for name, tensor in first.items()
        }

    def matrix_tensors(self, matrix: Quantized, input_scale: Tensor | None = None) -> dict[str, Tensor]:
        """One FP4 matrix's tensors, by suffix."""
        assert matrix.scales is not None
        suffix_of = {meaning.role: suffix for suffix, meaning in self.suffixes.items()}
        is_nvfp4 = matrix.global_scale is not None
        tensors = {
            suffix_of[Role.CODES]: matrix.data,
            suffix_of[Role.SCALES]: matrix.scales.view(torch.float8_e4m3fn) if is_nvfp4 else matrix.scales,
        }
        for role, multiplier in {Role.GLOBAL: matrix.global_scale, Role.INPUT: input_scale}.items():
            if multiplier is not None:
                suffix = suffix_of[role]
                stored = multiplier if self.suffixes[suffix].divides else multiplier.reciprocal()
                tensors[suffix] = stored.reshape(self.scalar_shape)
        return tensors


def is_fp8_cache(cache: object) -> bool:
    """Whether a KV-cache setting of any dialect means FP8 with one fixed scale."""
    if isinstance(cache, dict):
        return "num_bits" in cache and all(cache.get(key, value) == value for key, value in FP8_CACHE.items())
    return str(cache).lower() in ("fp8", "fp8_e4m3")
