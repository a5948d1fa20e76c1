"""A layer's experts as they will be written: their outline, and their values when there is no text."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fp4_moe_kernels import Quantized
from fp4_moe_kernels.formats.spec import Format
from fp4_moe_plugin.checkpoint.config import WRITABLE_DIALECTS
from fp4_moe_plugin.checkpoint.dense import DenseExperts
from fp4_moe_plugin.checkpoint.dialects.writable import ConvertedExpert
from fp4_moe_plugin.convert.allocation import Precision
from fp4_moe_plugin.convert.settings import Settings
from fp4_moe_plugin.rounding.search import round_expert


def round_without_text(
    experts: DenseExperts, format: Format, searches: bool, device: torch.device
) -> Iterator[ConvertedExpert]:
    """Each of a layer's experts in turn, by the `search` method or else by `rtn`."""
    for index in range(experts.layout.num_experts):
        expert = experts.read(index).to(device)
        yield ConvertedExpert(round_expert(expert.matrices, format, searches), expert.biases)


def matrix_outline(format: Format, outputs: int, inputs: int) -> Quantized:
    """The shapes and types of a matrix in FP4 or FP8, on the meta device."""
    with torch.device("meta"):
        if format.name == "fp8":
            codes = torch.empty(outputs, inputs, dtype=torch.uint8)
            return Quantized(format, codes, scales=None, row_scales=torch.empty(outputs, dtype=torch.float32))
        return Quantized(
            format,
            data=torch.empty(outputs, inputs // 2, dtype=torch.uint8),
            scales=torch.empty(outputs, inputs // format.block, dtype=torch.uint8),
            global_scale=torch.empty((), dtype=torch.float32) if format.row_scale else None,
        )


def layer_outline(experts: DenseExperts, settings: Settings, precision: Precision) -> dict[str, Tensor]:
    """The tensors that a layer will have in FP4 or FP8, by name, on the meta device."""
    outline = ConvertedExpert(weights={}, biases={})
    for projection in experts.layout.projections:
        outputs, inputs = experts.layout.sizes(projection)
        outline.weights[projection] = matrix_outline(settings.format_of(precision), outputs, inputs)
        if projection in experts.bias_types:
            outline.biases[projection] = torch.empty(outputs, dtype=experts.bias_types[projection], device="meta")
        if settings.has_input_scales and precision == "fp4":
            outline.input_scales[projection] = torch.empty((), dtype=torch.float32, device="meta")
    return WRITABLE_DIALECTS[settings.dialect].layer_outline(experts.layout, outline)
