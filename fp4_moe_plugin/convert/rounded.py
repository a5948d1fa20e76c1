"""Experts on their way to a shard: what each was, what it became, and the error between the two."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fp4_moe_kernels import Quantized
from fp4_moe_kernels.formats.spec import Format
from fp4_moe_plugin.checkpoint.dense import DenseExperts
from fp4_moe_plugin.checkpoint.dialects.writable import ConvertedExpert
from fp4_moe_plugin.rounding.search import round_expert

_ERROR_SAMPLE = 32  # the reported error is measured on every 32nd row


class RoundedExpert(NamedTuple):
    """original: the source's matrices, [outputs, inputs], by projection."""

    original: dict[str, Tensor]
    converted: ConvertedExpert


def round_without_text(
    experts: DenseExperts, format: Format, searches: bool, device: torch.device
) -> Iterator[RoundedExpert]:
    """Each of a layer's experts in turn, by the `search` method or else by `rtn`."""
    # Once glibc has freed a block this large, it keeps the temporaries' pages, instead of faulting each in anew.
    torch.empty(31 * 2**20, dtype=torch.uint8)
    for index in range(experts.layout.num_experts):
        expert = experts.read(index).to(device)
        weights = round_expert(expert.matrices, format, searches)
        yield RoundedExpert(expert.matrices, ConvertedExpert(weights, expert.biases))


def expert_outline(experts: DenseExperts, format: Format, has_input_scales: bool) -> ConvertedExpert:
    """The shapes and types that each of a layer's experts will have, on the meta device."""
    outline = ConvertedExpert(weights={}, biases={})
    with torch.device("meta"):
        scalar = torch.empty((), dtype=torch.float32)
        for projection in experts.layout.projections:
            outputs, inputs = experts.layout.sizes(projection)
            outline.weights[projection] = Quantized(
                format,
                data=torch.empty(outputs, inputs // 2, dtype=torch.uint8),
                scales=torch.empty(outputs, inputs // format.block, dtype=torch.uint8),
                global_scale=scalar if format.row_scale else None,
            )
            if projection in experts.bias_types:
                outline.biases[projection] = torch.empty(outputs, dtype=experts.bias_types[projection])
            if has_input_scales:
                outline.input_scales[projection] = scalar
    return outline


class ErrorMeter:
    """The RMS error over the RMS weight, on a sample of the rows of each expert that is added."""

    def __init__(self) -> None:
        self._squared_errors = 0.0
        self._squared_weights = 0.0

    def add(self, expert: RoundedExpert) -> None:
        for projection, matrix in expert.converted.weights.items():
            assert matrix.scales is not None
            original = expert.original[projection][::_ERROR_SAMPLE].double()
            sample = replace(matrix, data=matrix.data[::_ERROR_SAMPLE], scales=matrix.scales[::_ERROR_SAMPLE])
            self._squared_errors += torch.dist(sample.dequantize().double(), original).item() ** 2
            self._squared_weights += original.norm().item() ** 2

    @property
    def relative_error(self) -> float:
        return math.sqrt(self._squared_errors / self._squared_weights) if self._squared_weights else 0.0
