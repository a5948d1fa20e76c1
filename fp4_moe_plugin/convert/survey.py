"""One backward pass over a sample of the text, which serves both GPTQ and `--size`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fp4_moe_kernels import Quantized
from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_plugin.checkpoint.dense import declared_scale_block, read_matrix
from fp4_moe_plugin.checkpoint.encodings import Parts
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.convert.text import CalibrationText
from fp4_moe_plugin.display import progress
from fp4_moe_plugin.rounding.search import round_to_fp8

if TYPE_CHECKING:
    from fp4_moe_plugin.convert.sensitivity import SensitivityMeter
    from fp4_moe_plugin.modeling.gradients import ExpertsTrace, LinearTrace

_WIDEST_FOR_GPTQ = 8192  # a wider matrix's moments would take gigabytes, so it is rounded to nearest


class Survey:
    """What GPTQ needs of the pass waits in files in `folder`."""

    def __init__(
        self, source: Checkpoint, text: CalibrationText, uses_gptq: bool, device: torch.device, folder: Path
    ) -> None:
        self._source = source
        self._text = text
        self._uses_gptq = uses_gptq
        self._device = device
        self._folder = folder
        self._paths: dict[str, Path] = {}  # by the name of a layer of experts or of a matrix
        self._is_taken = False

    def take(self, linears: Mapping[str, Parts], meter: "SensitivityMeter | None" = None) -> None:
        """Runs the pass, unless it has run. linears: the matrices that may become FP8. `meter` sees each layer."""
        from fp4_moe_plugin.modeling.gradients import even_sample, trace_gradients  # Transformers is slow to import
        from fp4_moe_plugin.modeling.streaming import StreamedModel

        if self._is_taken:
            return
        self._is_taken = True
        streamed = StreamedModel(self._source, self._device)
        if meter is None and streamed.model.get_output_embeddings() is None:  # it predicts no tokens
            return

        def on_experts(trace: "ExpertsTrace") -> None:
            if self._uses_gptq:
                self._save(trace.layer.layout.name, trace.gradient)
            if meter is not None:
                meter.measure_experts(trace)
            advance(1)

        def on_linear(trace: "LinearTrace") -> None:
            if trace.name in linears:
                rounded = self._round(trace, linears[trace.name])
                if meter is not None:
                    meter.measure_linear(trace, rounded)

        windows = even_sample(self._text.windows)
        with progress("Measuring the layers", len(streamed.slots)) as advance:
            trace_gradients(streamed, windows, on_experts, on_linear if linears else None)

    def gradient_of(self, layer: str) -> Tensor | None:
        """[tokens, hidden] at the output of a layer of experts, or None if the pass did not reach it."""
        return torch.load(self._paths[layer], weights_only=True) if layer in self._paths else None

    def fp8_matrix(self, name: str, parts: Parts) -> Quantized:
        """By GPTQ if the pass rounded it so, or else to nearest."""
        if name in self._paths:
            codes, row_scales = torch.load(self._paths[name], weights_only=True)
            return Quantized(FORMATS["fp8"], codes, scales=None, row_scales=row_scales)
        return round_to_fp8(self._read(name, parts))

    def _round(self, trace: "LinearTrace", parts: Parts) -> Quantized:
        from fp4_moe_plugin.convert.solving import round_linear_with_gptq

        matrix = self._read(trace.name, parts).to(self._device)
        if not self._uses_gptq or max(matrix.shape) > _WIDEST_FOR_GPTQ:
            return round_to_fp8(matrix)
        rounded = round_linear_with_gptq(matrix, trace.x, trace.gradient)
        self._save(trace.name, (rounded.data, rounded.row_scales))
        return rounded

    def _read(self, name: str, parts: Parts) -> Tensor:
        return read_matrix(name, parts, declared_scale_block(self._source))

    def _save(self, name: str, value: object) -> None:
        torch.save(value, self._paths.setdefault(name, self._folder / str(len(self._paths))))
