"""gpt-oss: MXFP4 weights alone, all experts in one tensor, with gate and up rows alternating."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from fp4_moe_plugin.checkpoint.dialects.base import Json, Meaning, Role, Scheme, Schemes, method_of
from fp4_moe_plugin.checkpoint.dialects.exclusions import names_to_ignore
from fp4_moe_plugin.checkpoint.dialects.writable import Contents, ConvertedExpert, WritableDialect
from fp4_moe_plugin.checkpoint.layout import LayerLayout

_BYTES_PER_BLOCK = 16
_PROJECTIONS_IN = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


class GptOss(WritableDialect):
    name = "gpt-oss"
    transformers_reads = True
    suffixes: ClassVar[Mapping[str, Meaning]] = {
        "blocks": Meaning(Role.CODES),
        "scales": Meaning(Role.SCALES),
        "bias": Meaning(Role.BIAS),
    }

    def read(self, quantization: Json, model: Json) -> Schemes:
        if method_of(quantization) not in ("mxfp4", "gpt_oss_mxfp4"):
            return {}
        return {None: Scheme(weights="mxfp4", activations="bf16")}

    def write(self, contents: Contents) -> Json:
        kept = names_to_ignore(contents.modules, contents.model_type)
        return {"quant_method": "mxfp4", "modules_to_not_convert": kept}

    def expert_tensors(self, layout: LayerLayout, expert: int, converted: ConvertedExpert) -> dict[str, Tensor]:
        """This expert's slice of each tensor that all experts share."""
        named = {}
        for stored, projections in _PROJECTIONS_IN.items():
            matrices = [self.matrix_tensors(converted.weights[projection]) for projection in projections]
            codes = _alternate_rows([matrix["blocks"] for matrix in matrices])
            prefix = f"{layout.name}.{stored}"
            named[f"{prefix}_blocks"] = codes.unflatten(1, (-1, _BYTES_PER_BLOCK))
            named[f"{prefix}_scales"] = _alternate_rows([matrix["scales"] for matrix in matrices])
            named[f"{prefix}_bias"] = _alternate_rows([converted.biases[projection] for projection in projections])
        return named

    def layer_outline(self, layout: LayerLayout, sample: ConvertedExpert) -> dict[str, Tensor]:
        slices = self.expert_tensors(layout, 0, sample)
        return {name: tensor.expand(layout.num_experts, *tensor.shape) for name, tensor in slices.items()}


def _alternate_rows(tensors: list[Tensor]) -> Tensor:
    """Tensors of [rows, ...] as one of [len(tensors) * rows, ...], which takes a row from each in turn."""
    return torch.stack(tensors, dim=1).flatten(0, 1)
