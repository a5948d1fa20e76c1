"""A conversion from start to end. It holds one expert, or one piece of another tensor, at a time."""

import filecmp
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from fp4_moe_kernels.target import default_device
from fp4_moe_plugin.audit import source_layers
from fp4_moe_plugin.checkpoint.config import WRITABLE_DIALECTS, declaration_of, is_gpt_oss, quantization_config
from fp4_moe_plugin.checkpoint.dense import DenseExperts, declared_scale_block, other_tensors
from fp4_moe_plugin.checkpoint.dialects.base import Json
from fp4_moe_plugin.checkpoint.dialects.exclusions import Modules
from fp4_moe_plugin.checkpoint.dialects.writable import Contents
from fp4_moe_plugin.checkpoint.encodings import Parts
from fp4_moe_plugin.checkpoint.files import INDEX, Checkpoint
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.convert import passthrough
from fp4_moe_plugin.convert.card import model_card
from fp4_moe_plugin.convert.declarations import carry_over, result_configs
from fp4_moe_plugin.convert.destination import RECORD, Destination, open_destination
from fp4_moe_plugin.convert.inventory import CARD, take_inventory
from fp4_moe_plugin.convert.plan import FilePlan, Outline
from fp4_moe_plugin.convert.report import Earlier, Summary
from fp4_moe_plugin.convert.rounded import ErrorMeter, RoundedExpert, expert_outline, round_without_text
from fp4_moe_plugin.convert.settings import Settings, choose_layers
from fp4_moe_plugin.errors import CheckpointError, InputError
from fp4_moe_plugin.rounding.search import ROUNDING_FORMATS


class Conversion:
    def __init__(self, source: Checkpoint, settings: Settings) -> None:
        """Checks all that can be checked without reading the experts."""
        self.source = source
        self.scale_block = declared_scale_block(source)
        if is_gpt_oss(source.config) and settings.format == "mxfp4":  # the only form that stock vLLM loads
            if settings.ignore:
                raise InputError("vLLM cannot mix MXFP4 and 16-bit layers in gpt-oss. Leave out --ignore.")
            settings = replace(settings, dialect="gpt-oss")
        self.settings = settings
        self.format = ROUNDING_FORMATS[settings.format]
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
        layer_outlines = {name: self._outline_of(experts) for name, experts in self.experts.items()}
        self.plan = FilePlan(source, self.inventory, self.layers, layer_outlines)

        self.windows: Tensor | None = None  # the calibration text's token ids, [windows, tokens]
        self.text_notes: list[str] = []
        if settings.calibration is not None:
            self._read_calibration(settings.calibration)
        self.total_bytes = sum(tensor.nbytes for tensor in source.tensors.values())

    def _outline_of(self, experts: DenseExperts) -> Outline:
        sample = expert_outline(experts, self.format, self.settings.has_input_scales)
        return self.dialect.layer_outline(experts.layout, sample)

    def _read_calibration(self, path: Path) -> None:
        from fp4_moe_plugin.modeling.text import read_text

        text = read_text(path, self.settings.text_fields)
        from fp4_moe_plugin.modeling.tokenizer import Tokenizer  # Transformers takes seconds to import

        tokenizer = Tokenizer(self.source)
        asked = self.settings.calibration_tokens
        windows = tokenizer.spread(text, asked)
        self.windows = tokenizer.with_prefix(windows)
        self.text_notes = [f"{windows.numel():,} tokens were used, of {asked:,} asked for."]
        if windows.numel() < asked / 2:
            self.text_notes.append("That is little: give a longer text.")
        self.text_notes += text.notes + tokenizer.notes

    def _require_convertible(self, layer: StoredLayer) -> None:
        layout = layer.layout
        block = self.format.block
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

    def run(self, folder: Path, advance: Callable[[int], None]) -> Summary:
        """Writes the result in `folder`, or resumes there. `advance` is told how many more source bytes are done."""
        opened = open_destination(folder, self.source.folder, self._identity(), self.plan.weight_files)
        with opened as destination, torch.inference_mode():
            earlier = self._describe_earlier(destination) if destination.was_whole else None
            self._copy_other_weights(destination, advance)
            self._convert_layers(destination, advance)
            if earlier:
                destination.restore_config()
            else:
                self._finish(destination)
            return self._summary(destination, earlier)

    def _copy_other_weights(self, destination: Destination, advance: Callable[[int], None]) -> None:
        for shard in self.plan.other_shards:
            tensors = {name: self.plan.others[name] for name in self.plan.shards[shard]}
            self._copy(destination, shard, tensors, advance)
        for side in self.plan.side_files:
            if side.is_widened:
                self._copy(destination, side.name, side.tensors, advance)
            elif not destination.finished(side.name):
                destination.copy_weights(side.name, self.source.folder / side.name)

    def _convert_layers(self, destination: Destination, advance: Callable[[int], None]) -> None:
        pending = []
        for name, shard in self.plan.shard_of_layer.items():
            if destination.finished(shard):
                advance(self.layers[name].nbytes)
            else:
                pending.append(name)
        if pending and self.windows is not None:
            self._convert_with_text(destination, pending, self.windows, advance)
        else:
            for name in pending:
                self._write_layer(destination, name, self._round_without_text(name), advance)

    def _convert_with_text(
        self, destination: Destination, pending: list[str], windows: Tensor, advance: Callable[[int], None]
    ) -> None:
        from fp4_moe_plugin.convert import calibration

        def visit(inputs: calibration.LayerInputs) -> None:
            name = inputs.experts.layout.name
            if name not in pending:
                return
            pending.remove(name)
            if self.settings.method == "gptq":
                rounded = calibration.round_with_gptq(inputs, self.format)
            else:
                rounded = self._round_without_text(name)
            if self.settings.has_input_scales:
                rounded = calibration.with_input_scales(rounded, inputs)
            self._write_layer(destination, name, rounded, advance)

        calibration.calibrate(self.source, windows, self.device, visit)
        if pending:
            raise InputError(f"The calibration text never reached {pending[0]}. Convert with --ignore {pending[0]}.")

    def _round_without_text(self, layer: str) -> Iterator[RoundedExpert]:
        searches = self.settings.method != "rtn"
        return round_without_text(self.experts[layer], self.format, searches, self.device)

    def _copy(
        self,
        destination: Destination,
        shard: str,
        tensors: dict[str, Parts],
        advance: Callable[[int], None],
    ) -> None:
        if destination.finished(shard):
            advance(sum(part.nbytes for parts in tensors.values() for part in parts.values()))
            return
        outline = {name: passthrough.outline_of(name, parts) for name, parts in tensors.items()}
        with destination.shard(shard, outline, notes={}) as writer:
            for name, parts in tensors.items():
                passthrough.copy_tensor(name, parts, self.scale_block, writer, advance)

    def _write_layer(
        self, destination: Destination, layer: str, rounded: Iterable[RoundedExpert], advance: Callable[[int], None]
    ) -> None:
        layout = self.layers[layer].layout
        shard = self.plan.shard_of_layer[layer]
        notes: Json = {"layer": layer}
        meter = ErrorMeter()
        bytes_per_expert = self.layers[layer].nbytes // layout.num_experts
        with destination.shard(shard, self.plan.shards[shard], notes) as writer:
            for index, expert in enumerate(rounded):
                for name, tensor in self.dialect.expert_tensors(layout, index, expert.converted).items():
                    writer.append(name, tensor)
                meter.add(expert)
                advance(bytes_per_expert)
            notes["error"] = meter.relative_error

    def _finish(self, destination: Destination) -> None:
        """Writes all that is not weights, with config.json last."""
        plan = self.plan
        for name, original in plan.copies.items():
            destination.add_file(name, original.read_bytes())
        destination.add_file(CARD, self.card.encode())
        destination.write_json(INDEX, {"metadata": {"total_size": plan.result_bytes}, "weight_map": plan.weight_map})
        modules = Modules(
            kept=plan.kept,
            converted=[layer.layout for layer in self.layers.values()],
            skipped=self.skipped + [layout for side in plan.side_files for layout in side.layouts],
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
        first_layer = next(iter(self.layers))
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
        errors = {}
        for layer, shard in plan.shard_of_layer.items():
            notes = destination.finished(shard) or {}
            errors[layer] = notes.get("error", math.nan)
        were_fp8 = all("weight" in parts and parts["weight"].dtype.is_floating_point for parts in plan.widened)
        return Summary(
            bytes_before=self.total_bytes,
            bytes_after=plan.result_bytes,
            bytes_converted=sum(layer.nbytes for layer in self.layers.values()),
            errors=errors,
            kept=plan.kept,
            widened=len(plan.widened),
            widened_from="FP8" if were_fp8 else "quantized",
            text_notes=self.text_notes,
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
            "format_version": 1,
            "source": hashlib.sha256(json.dumps([self.source.config, files], sort_keys=True).encode()).hexdigest(),
            "format": settings.format,
            "method": settings.method,
            "dialect": settings.dialect,
            "activations": settings.activations,
            "ignore": sorted(settings.ignore),
            "calibration": None if self.windows is None else hashlib.sha256(self.windows.numpy().data).hexdigest(),
        }
