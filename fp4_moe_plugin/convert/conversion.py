"""A conversion from start to end. It holds one expert, or one piece of another tensor, at a time."""

import filecmp
import hashlib
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from fp4_moe_kernels.formats.spec import Format
from fp4_moe_kernels.target import default_device
from fp4_moe_plugin.audit import source_layers
from fp4_moe_plugin.checkpoint.config import WRITABLE_DIALECTS, declaration_of, is_gpt_oss, quantization_config
from fp4_moe_plugin.checkpoint.dense import DenseExperts, declared_scale_block, other_tensors
from fp4_moe_plugin.checkpoint.dialects.base import Json
from fp4_moe_plugin.checkpoint.dialects.exclusions import Modules
from fp4_moe_plugin.checkpoint.dialects.writable import Contents, ConvertedExpert
from fp4_moe_plugin.checkpoint.encodings import Parts
from fp4_moe_plugin.checkpoint.files import INDEX, Checkpoint
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.checkpoint.layout import LayerLayout
from fp4_moe_plugin.convert import passthrough
from fp4_moe_plugin.convert.allocation import Allocation, Precision
from fp4_moe_plugin.convert.card import model_card
from fp4_moe_plugin.convert.declarations import carry_over, result_configs
from fp4_moe_plugin.convert.destination import RECORD, Destination, open_destination
from fp4_moe_plugin.convert.inventory import CARD, take_inventory
from fp4_moe_plugin.convert.plan import FilePlan, Outline
from fp4_moe_plugin.convert.report import Earlier, Summary
from fp4_moe_plugin.convert.rounded import layer_outline, round_without_text
from fp4_moe_plugin.convert.settings import Settings, choose_layers
from fp4_moe_plugin.convert.sizing import Sizer
from fp4_moe_plugin.convert.text import CalibrationText
from fp4_moe_plugin.display import progress
from fp4_moe_plugin.errors import CheckpointError, InputError


class Conversion:
    def __init__(self, source: Checkpoint, settings: Settings) -> None:
        """Checks all that can be checked without reading the experts."""
        self.source = source
        self.scale_block = declared_scale_block(source)
        if is_gpt_oss(source.config) and settings.format == "mxfp4":  # the only form that stock vLLM loads
            if settings.ignore:
                raise InputError("vLLM cannot mix MXFP4 and 16-bit layers in gpt-oss. Leave out --ignore.")
            if settings.size is not None:
                raise InputError("vLLM cannot mix MXFP4 with other formats in gpt-oss. Leave out --size.")
            settings = replace(settings, dialect="gpt-oss")
        self.settings = settings
        self.dialect = WRITABLE_DIALECTS[settings.dialect]
        self.device = default_device()

        layers = source_layers(source)
        everything_else = list(other_tensors(source, {layer.layout.name for layer in layers}))
        self.layers = {layer.layout.name: layer for layer in choose_layers(layers, settings.ignore, everything_else)}
        self.skipped = [layer.layout for layer in layers if layer.layout.name not in self.layers]
        for layer in self.layers.values():
            self._require_convertible(layer)
        self.experts = {name: DenseExperts(layer, self.scale_block) for name, layer in self.layers.items()}

        self.source_settings = carry_over(source, self.dialect)
        self.inventory = take_inventory(source)
        self.card = model_card(source.folder, self.inventory.card, settings)
        self.allocation = Allocation(experts=dict.fromkeys(self.layers, "fp4"), fp8_linears=[])
        self.plan = self._plan()
        self.sizer = None if settings.size is None else Sizer(source, settings, self.experts, self.plan)
        self.text = CalibrationText(source, settings, self.device)
        self.total_bytes = sum(tensor.nbytes for tensor in source.tensors.values())

    def _plan(self) -> FilePlan:
        """For the present `allocation`."""
        outlines = {
            name: layer_outline(self.experts[name], self.settings, precision)
            for name, precision in self.allocation.experts.items()
            if precision != "16-bit"
        }
        converted = {name: self.layers[name] for name in outlines}
        return FilePlan(self.source, self.inventory, converted, outlines, self.allocation.fp8_linears)

    def _require_convertible(self, layer: StoredLayer) -> None:
        layout = layer.layout
        block = self.settings.format_of("fp4").block
        if layer.is_packed:
            raise CheckpointError(
                f"{layout.name} is already quantized to FP4. "
                "Serve an FP4 model as it is, or convert from the 16-bit or FP8 original."
            )
        if layout.hidden % block or layout.intermediate % block:
            remedy = " Try --format nvfp4." if self.settings.format == "mxfp4" else ""
            raise CheckpointError(
                f"{layout.name} is {layout.hidden} by {layout.intermediate}, and {self.settings.format} needs "
                f"multiples of {block}.{remedy}"
            )

    def run(self, folder: Path) -> Summary:
        """Writes the result in `folder`, or resumes there. Progress goes to standard error."""
        # Once glibc has freed a block this large, it keeps the temporaries' pages, instead of faulting each in anew.
        torch.empty(31 * 2**20, dtype=torch.uint8)
        opened = open_destination(folder, self.source.folder, self._identity())
        with opened as destination, tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            if (sizer := self.sizer) is not None:
                self.allocation = destination.allocation(lambda: sizer.allocate(self.text.windows, self.device))
                self.plan = self._plan()
            destination.check_shards(self.plan.weight_files)
            earlier = self._describe_earlier(destination) if destination.was_whole else None
            pending = [name for name, shard in self.plan.shard_of_layer.items() if not destination.finished(shard)]
            windows = self.text.windows if pending and self.settings.runs_the_model else None
            gradients = self._gradients(windows, Path(scratch))
            with progress("Converting", self.total_bytes) as advance:
                self._copy_other_weights(destination, advance)
                advance(sum(self.layers[name].nbytes for name in self.plan.shard_of_layer if name not in pending))
                self._convert_layers(destination, pending, windows, gradients, advance)
            if earlier:
                destination.restore_config()
            else:
                self._finish(destination)
            return self._summary(destination, earlier)

    def _copy_other_weights(self, destination: Destination, advance: Callable[[int], None]) -> None:
        for shard, names in self.plan.other_shards.items():
            tensors = {name: self.plan.others[name] for name in names}
            self._copy(destination, shard, self.plan.shards[shard], tensors, advance)
        for side in self.plan.side_files:
            if side.is_widened:
                self._copy(destination, side.name, side.outline, side.tensors, advance)
            elif not destination.finished(side.name):
                destination.copy_weights(side.name, self.source.folder / side.name)

    def _gradients(self, windows: Tensor | None, scratch: Path) -> Callable[[str], Tensor | None]:
        """By a layer's name, the gradient at its output. Only GPTQ has a use for them."""
        if windows is None or self.settings.method != "gptq":
            return lambda _layer: None
        from fp4_moe_plugin.convert.calibration import Gradients

        gradients = Gradients(scratch)
        with progress("Weighing the outputs", len(self.layers) + len(self.skipped)) as advance:
            gradients.measure(self.source, windows, self.device, advance)
        return gradients.of

    def _convert_layers(
        self,
        destination: Destination,
        pending: list[str],
        windows: Tensor | None,
        gradients: Callable[[str], Tensor | None],
        advance: Callable[[int], None],
    ) -> None:
        if windows is None:
            for name in pending:
                self._write_layer(destination, name, self._round_without_text(name), advance)
            return
        from fp4_moe_plugin.convert import calibration, solving

        unreached = list(pending)

        def visit(inputs: calibration.LayerInputs) -> None:
            name = inputs.experts.layout.name
            if name not in unreached:
                return
            unreached.remove(name)
            if self.settings.method == "gptq":
                rounded = solving.round_with_gptq(inputs, self._format_of(name), gradients(name))
            else:
                rounded = self._round_without_text(name)
            if self.settings.has_input_scales and self.allocation.experts[name] == "fp4":
                rounded = calibration.with_input_scales(rounded, inputs)
            self._write_layer(destination, name, rounded, advance)

        calibration.calibrate(self.source, windows, self.device, visit)
        if unreached:
            raise InputError(
                f"The calibration text never reached {unreached[0]}. Convert with --ignore {unreached[0]}."
            )

    def _format_of(self, layer: str) -> Format:
        return self.settings.format_of(self.allocation.experts[layer])

    def _round_without_text(self, layer: str) -> Iterator[ConvertedExpert]:
        searches = self.settings.method != "rtn"
        return round_without_text(self.experts[layer], self._format_of(layer), searches, self.device)

    def _copy(
        self,
        destination: Destination,
        shard: str,
        outline: Outline,
        tensors: dict[str, Parts],
        advance: Callable[[int], None],
    ) -> None:
        if destination.finished(shard):
            advance(sum(part.nbytes for parts in tensors.values() for part in parts.values()))
            return
        with destination.shard(shard, outline) as writer:
            for name, parts in tensors.items():
                if name in self.plan.fp8_linears:
                    passthrough.write_as_fp8(name, parts, self.scale_block, writer)
                    advance(sum(part.nbytes for part in parts.values()))
                else:
                    passthrough.copy_tensor(name, parts, self.scale_block, writer, advance)

    def _write_layer(
        self, destination: Destination, layer: str, rounded: Iterable[ConvertedExpert], advance: Callable[[int], None]
    ) -> None:
        layout = self.layers[layer].layout
        shard = self.plan.shard_of_layer[layer]
        bytes_per_expert = self.layers[layer].nbytes // layout.num_experts
        with destination.shard(shard, self.plan.shards[shard]) as writer:
            for index, expert in enumerate(rounded):
                for name, tensor in self.dialect.expert_tensors(layout, index, expert).items():
                    writer.append(name, tensor)
                advance(bytes_per_expert)

    def _layouts(self, precision: Precision) -> list[LayerLayout]:
        return [self.layers[name].layout for name in self.allocation.layers_in(precision)]

    def _finish(self, destination: Destination) -> None:
        """Writes all that is not weights, with config.json last."""
        plan = self.plan
        for name, original in plan.copies.items():
            destination.add_file(name, original.read_bytes())
        destination.add_file(CARD, self.card.encode())
        destination.write_json(INDEX, {"metadata": {"total_size": plan.result_bytes}, "weight_map": plan.weight_map})
        modules = Modules(
            kept=plan.kept,
            converted=self._layouts("fp4"),
            skipped=self.skipped
            + self._layouts("16-bit")
            + [each for side in plan.side_files for each in side.layouts],
            fp8_layers=self._layouts("fp8"),
            fp8_linears=[name.removesuffix(".weight") for name in self.allocation.fp8_linears],
        )
        contents = Contents(
            format=self.settings.format,
            has_input_scales=self.settings.has_input_scales,
            model_type=str(self.source.config.get("model_type")),
            modules=modules,
            carried=self.source_settings.carried,
        )
        configs = result_configs(self.source.config, self.dialect, contents, self.settings.activations)
        for name, config in configs.items():
            destination.write_json(name, config)

    def _describe_earlier(self, destination: Destination) -> Earlier:
        config = destination.config()
        first_layer = self.allocation.layers_in("fp4")[0]
        activations = declaration_of(config, quantization_config(config)).scheme(first_layer).activations
        # The first release recorded no activations, and its folders stand unless others are asked for by name.
        if "activations" not in destination.identity and self.settings.asked_activations not in ("auto", activations):
            raise InputError(
                f"{destination.folder} holds a conversion that declares {activations} activations. "
                "Choose a new folder, or delete that one."
            )
        differing = [] if (destination.folder / INDEX).exists() else [INDEX]
        for name in self.inventory.support:
            copy = destination.folder / name
            if not (copy.is_file() and filecmp.cmp(self.source.folder / name, copy, shallow=False)):
                differing.append(str(name))
        left_behind = (name for name in self.inventory.left_behind if name.suffix != ".safetensors")
        foreign = {name.parts[0] for name in left_behind if (destination.folder / name).is_file()}
        return Earlier(
            activations=activations,
            differing=differing,
            foreign=sorted(foreign - {RECORD, ".git"}),
            has_digests=destination.has_digests,
        )

    def _summary(self, destination: Destination, earlier: Earlier | None) -> Summary:
        plan = self.plan
        were_fp8 = all("weight" in parts and parts["weight"].dtype.is_floating_point for parts in plan.widened)
        return Summary(
            bytes_before=self.total_bytes,
            bytes_after=plan.result_bytes,
            bytes_converted=sum(self.layers[name].nbytes for name in self.allocation.layers_in("fp4")),
            allocation=self.allocation,
            kept=plan.kept,
            widened=len(plan.widened),
            widened_from="FP8" if were_fp8 else "quantized",
            text_notes=self.text.notes,
            source_settings=self.source_settings,
            copied=sorted([*plan.copies, *(side.name for side in plan.side_files)]),
            left_behind=self.inventory.left_behind,
            replaced=destination.replaced,
            earlier=earlier,
        )

    def _identity(self) -> Json:
        """All that decides the result. Sizes and times stand in for the weights, which are too slow to hash."""
        paths = sorted({tensor.path for tensor in self.source.tensors.values()})
        files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        settings = self.settings
        return {
            "format_version": 1 if settings.size is None else 2,  # 2 may hold FP8 too
            "source": hashlib.sha256(json.dumps([self.source.config, files], sort_keys=True).encode()).hexdigest(),
            "format": settings.format,
            "method": settings.method,
            "dialect": settings.dialect,
            "activations": settings.activations,
            "ignore": sorted(settings.ignore),
            "calibration": self.text.identity,
            "size": settings.size,
        }
