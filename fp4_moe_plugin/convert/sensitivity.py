"""What each precision would cost each layer, in KL divergence on a sample of text."""

from collections.abc import Mapping

import torch

from fp4_moe_kernels import Quantized
from fp4_moe_kernels.formats.spec import FORMATS, Format
from fp4_moe_plugin.checkpoint.dense import Expert
from fp4_moe_plugin.conventions import activation_of
from fp4_moe_plugin.convert.allocation import Costs, Errors, Precision
from fp4_moe_plugin.convert.settings import Settings
from fp4_moe_plugin.modeling.dense_moe import Fetch, dense_moe
from fp4_moe_plugin.modeling.gradients import ExpertsTrace, LinearTrace, kl_of
from fp4_moe_plugin.rounding.search import round_expert

# GPTQ is too slow to try on every option. On Granite it leaves about this much of nearest rounding's error.
_LEFT_BY_GPTQ = 0.55


class SensitivityMeter:
    """costs: the options to measure. groups: the matrices of each group of linear layers among them."""

    def __init__(self, settings: Settings, costs: Costs, groups: Mapping[str, list[str]]) -> None:
        self._settings = settings
        self._costs = costs
        self._group_of = {matrix: name for name, matrices in groups.items() for matrix in matrices}
        # What the text never reaches costs nothing, and so is left as narrow as it can be.
        self.errors: Errors = {name: dict.fromkeys(options, 0.0) for name, options in costs.items()}

    def measure_linear(self, trace: LinearTrace, rounded: Quantized) -> None:
        self.errors[self._group_of[trace.name]]["fp8"] += trace.kl_with(rounded.dequantize())

    def measure_experts(self, trace: ExpertsTrace) -> None:
        name = trace.layer.layout.name
        for precision in self._costs.get(name, {}):
            if precision != "16-bit":
                fetch = self._rounded(trace, precision)
                inputs = self._input_format(precision)
                y = dense_moe(fetch, activation_of(trace.layer), trace.x, trace.topk_weights, trace.topk_ids, inputs)
                self.errors[name][precision] = kl_of(y.float() - trace.y, trace.gradient).sum().item()

    def _input_format(self, precision: Precision) -> Format:
        """Static scales, which are not known yet, err about as much as a scale for each token does."""
        return FORMATS["fp8" if precision == "fp8" else self._settings.activations.removesuffix("_static")]

    def _rounded(self, trace: ExpertsTrace, precision: Precision) -> Fetch:
        method = self._settings.method
        share = _LEFT_BY_GPTQ if method == "gptq" else 1.0

        def fetch(index: int) -> Expert:
            matrices, biases = trace.fetch(index).to(trace.x.device, torch.float32)
            rounded = round_expert(matrices, self._settings.format_of(precision), searches=method == "search")
            return Expert({name: matrices[name].lerp(q.dequantize(), share) for name, q in rounded.items()}, biases)

        return fetch
