"""What each precision would cost each layer, in KL divergence on a sample of text."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from fp4_moe_kernels.formats.spec import FORMATS, Format
from fp4_moe_plugin.checkpoint.dense import DenseExperts, Expert, declared_scale_block
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.conventions import activation_of
from fp4_moe_plugin.convert.allocation import Costs, Errors, Precision
from fp4_moe_plugin.convert.settings import Settings
from fp4_moe_plugin.modeling.dense_moe import Fetch, dense_moe
from fp4_moe_plugin.modeling.gradients import ExpertsTrace, LinearTrace, even_sample, kl_of, trace_gradients
from fp4_moe_plugin.modeling.streaming import StreamedModel
from fp4_moe_plugin.rounding.search import round_expert, round_to_fp8

# GPTQ is too slow to try on every option. It leaves about this much of nearest rounding's error in an output.
_LEFT_BY_GPTQ = 0.55


class SensitivityMeter:
    """costs: the options to measure. groups: the matrices of each group of linear layers among them."""

    def __init__(self, source: Checkpoint, settings: Settings, costs: Costs, groups: Mapping[str, list[str]]) -> None:
        self._source = source
        self._settings = settings
        self._costs = costs
        self._groups = groups
        self._errors: Errors = {name: {"16-bit": 0.0} for name in costs}
        self._linear_kls: dict[str, float] = {}

    def measure(self, windows: Tensor, device: torch.device, advance: Callable[[int], None]) -> Errors:
        """windows: ids [windows, tokens]. `advance` is told of each layer of experts."""

        def on_experts(trace: ExpertsTrace) -> None:
            self._measure_experts(trace)
            advance(1)

        trace_gradients(
            StreamedModel(self._source, device), even_sample(windows), self._reader_of, on_experts, self._measure_linear
        )
        # What the text never reached is left as narrow as it can be.
        for name, matrices in self._groups.items():
            self._errors[name]["fp8"] = sum(self._linear_kls.get(matrix, 0.0) for matrix in matrices)
        return {name: dict.fromkeys(self._costs[name], 0.0) | errors for name, errors in self._errors.items()}

    def _reader_of(self, layer: StoredLayer) -> Fetch:
        return DenseExperts(layer, declared_scale_block(self._source)).read

    def _measure_experts(self, trace: ExpertsTrace) -> None:
        name = trace.layer.layout.name
        for precision in self._costs.get(name, {}):
            if precision != "16-bit":
                fetch = self._rounded(trace, precision)
                inputs = self._input_format(precision)
                y = dense_moe(fetch, activation_of(trace.layer), trace.x, trace.topk_weights, trace.topk_ids, inputs)
                self._errors[name][precision] = kl_of(y.float() - trace.y, trace.gradient).sum().item()

    def _input_format(self, precision: Precision) -> Format:
        """Static scales, which are not known yet, err about as much as a scale for each token does."""
        return FORMATS["fp8" if precision == "fp8" else self._settings.activations.removesuffix("_static")]

    def _rounded(self, trace: ExpertsTrace, precision: Precision) -> Fetch:
        read = self._reader_of(trace.layer)
        method = self._settings.method
        share = _LEFT_BY_GPTQ if method == "gptq" else 1.0

        def fetch(index: int) -> Expert:
            matrices, biases = read(index).to(trace.x.device, torch.float32)
            rounded = round_expert(matrices, self._settings.format_of(precision), searches=method == "search")
            return Expert({name: matrices[name].lerp(q.dequantize(), share) for name, q in rounded.items()}, biases)

        return fetch

    def _measure_linear(self, trace: LinearTrace) -> None:
        if any(trace.name in matrices for matrices in self._groups.values()):
            self._linear_kls[trace.name] = trace.kl_with(round_to_fp8(trace.weight).dequantize())
