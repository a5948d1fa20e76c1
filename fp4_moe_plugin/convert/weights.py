"""Writing a conversion's weight files.

It holds one expert, or one piece of another tensor, at a time. GPTQ holds a whole layer's rounded experts.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fp4_moe_kernels.formats.spec import Format
from fp4_moe_plugin.checkpoint.config import WRITABLE_DIALECTS
from fp4_moe_plugin.checkpoint.dense import DenseExperts, declared_scale_block
from fp4_moe_plugin.checkpoint.dialects.writable import ConvertedExpert
from fp4_moe_plugin.checkpoint.encodings import Parts
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.convert import passthrough
from fp4_moe_plugin.convert.allocation import Allocation
from fp4_moe_plugin.convert.destination import Destination
from fp4_moe_plugin.convert.plan import FilePlan, Outline
from fp4_moe_plugin.convert.rounded import round_without_text
from fp4_moe_plugin.convert.settings import Settings
from fp4_moe_plugin.convert.survey import Survey
from fp4_moe_plugin.convert.text import CalibrationText
from fp4_moe_plugin.display import progress
from fp4_moe_plugin.errors import InputError

Advance = Callable[[int], None]  # is told of the source's bytes as they are done


@dataclass(frozen=True)
class WeightWriter:
    source: Checkpoint
    settings: Settings
    layers: Mapping[str, StoredLayer]
    allocation: Allocation
    plan: FilePlan
    survey: Survey
    destination: Destination
    device: torch.device

    def write(self, text: CalibrationText) -> None:
        """All the files that an earlier run has not finished."""
        plan = self.plan
        finished = self.destination.finished
        pending = [name for name, shard in plan.shard_of_layer.items() if not finished(shard)]
        others = [name for shard, names in plan.other_shards.items() if not finished(shard) for name in names]
        linears = {name: plan.others[name] for name in others if name in plan.fp8_linears}
        if self.settings.method == "gptq" and (pending or linears):
            self.survey.take(linears)
        windows = text.windows if pending and self.settings.runs_the_model else None
        with progress("Converting", sum(tensor.nbytes for tensor in self.source.tensors.values())) as advance:
            self._copy_other_weights(advance)
            advance(sum(self.layers[name].nbytes for name in plan.shard_of_layer if name not in pending))
            if windows is None:
                for name in pending:
                    self._write_layer(name, self._round_without_text(name), advance)
            else:
                self._convert_on_text(pending, windows, advance)

    def _copy_other_weights(self, advance: Advance) -> None:
        for shard, names in self.plan.other_shards.items():
            self._copy(shard, self.plan.shards[shard], {name: self.plan.others[name] for name in names}, advance)
        for side in self.plan.side_files:
            if side.is_widened:
                self._copy(side.name, side.outline, side.tensors, advance)
            elif not self.destination.finished(side.name):
                self.destination.copy_weights(side.name, self.source.folder / side.name)

    def _copy(self, shard: str, outline: Outline, tensors: dict[str, Parts], advance: Advance) -> None:
        if self.destination.finished(shard):
            advance(sum(part.nbytes for parts in tensors.values() for part in parts.values()))
            return
        with self.destination.shard(shard, outline) as writer:
            for name, parts in tensors.items():
                if name in self.plan.fp8_linears:
                    for stored, tensor in passthrough.fp8_tensors(name, self.survey.fp8_matrix(name, parts)).items():
                        writer.append(stored, tensor)
                    advance(sum(part.nbytes for part in parts.values()))
                else:
                    passthrough.copy_tensor(name, parts, declared_scale_block(self.source), writer, advance)

    def _convert_on_text(self, pending: list[str], windows: Tensor, advance: Advance) -> None:
        from fp4_moe_plugin.convert import calibration, solving  # Transformers takes seconds to import

        unreached = list(pending)

        def visit(inputs: calibration.LayerInputs) -> None:
            name = inputs.experts.layout.name
            if name not in unreached:
                return
            unreached.remove(name)
            rounded: Iterable[ConvertedExpert]
            if self.settings.method == "gptq":
                rounded = solving.round_with_gptq(inputs, self._format_of(name), self.survey.gradient_of(name))
            else:
                rounded = self._round_without_text(name)
            if self.settings.has_input_scales and self.allocation.experts[name] == "fp4":
                rounded = calibration.with_input_scales(rounded, inputs)
            self._write_layer(name, rounded, advance)

        calibration.calibrate(self.source, windows, self.device, visit)
        if unreached:
            raise InputError(
                f"The calibration text never reached {unreached[0]}. Convert with --ignore {unreached[0]}."
            )

    def _format_of(self, layer: str) -> Format:
        return self.settings.format_of(self.allocation.experts[layer])

    def _round_without_text(self, layer: str) -> Iterator[ConvertedExpert]:
        experts = DenseExperts(self.layers[layer], declared_scale_block(self.source))
        return round_without_text(experts, self._format_of(layer), self.settings.method != "rtn", self.device)

    def _write_layer(self, layer: str, rounded: Iterable[ConvertedExpert], advance: Advance) -> None:
        layout = self.layers[layer].layout
        shard = self.plan.shard_of_layer[layer]
        dialect = WRITABLE_DIALECTS[self.settings.dialect]
        bytes_per_expert = self.layers[layer].nbytes // layout.num_experts
        with self.destination.shard(shard, self.plan.shards[shard]) as writer:
            for index, expert in enumerate(rounded):
                for name, tensor in dialect.expert_tensors(layout, index, expert).items():
                    writer.append(name, tensor)
                advance(bytes_per_expert)
