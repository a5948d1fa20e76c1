"""A conversion from start to end. It holds one expert, or one piece of another tensor, at a time."""

import filecmp
import hashlib
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from fp4_moe_kernels.target import default_device
from fp4_moe_plugin.audit import source_layers
from fp4_moe_plugin.checkpoint.config import declaration_of, is_gpt_oss, quantization_config
from fp4_moe_plugin.checkpoint.dense import DenseExperts, fp8_block, other_tensors
from fp4_moe_plugin.checkpoint.dialects.base import Json
from fp4_moe_plugin.checkpoint.files import INDEX, Checkpoint
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.convert import output, passthrough
from fp4_moe_plugin.convert.card import SOURCE_CARD, model_card
from fp4_moe_plugin.convert.declarations import carry_over
from fp4_moe_plugin.convert.destination import RECORD, Destination, open_destination
from fp4_moe_plugin.convert.exclusions import Modules
from fp4_moe_plugin.convert.inventory import CARD, take_inventory
from fp4_moe_plugin.convert.output import ConvertedExpert, Rounded
from fp4_moe_plugin.convert.report import Earlier, Summary
from fp4_moe_plugin.convert.settings import Settings, choose_layers
from fp4_moe_plugin.convert.side_files import side_files
from fp4_moe_plugin.errors import CheckpointError, InputError
from fp4_moe_plugin.rounding.search import WEIGHT_FORMATS, round_expert

_ERROR_SAMPLE = 32  # the reported error is measured on every 32nd row


class Conversion:
    def __init__(self, source: Checkpoint, settings: Settings) -> None:
        """Checks all that can be checked without reading the experts."""
        self.source, self.block = source, fp8_block(source)
        if is_gpt_oss(source.config) and settings.format == "mxfp4":  # the only form that stock vLLM loads
            if settings.ignore:
                raise InputError("vLLM cannot mix MXFP4 and 16-bit layers in gpt-oss. Leave out --ignore.")
            settings = replace(settings, dialect="gpt-oss")
        self.settings, self.format = settings, WEIGHT_FORMATS[settings.format]
        self.device = default_device()
        layers = source_layers(source)
        everything_else = list(other_tensors(source, {layer.layout.name for layer in layers}))
        self.layers = {layer.layout.name: layer for layer in choose_layers(layers, settings.ignore, everything_else)}
        for layer in self.layers.values():
            self._check(layer)
        self.experts = {name: DenseExperts(layer, self.block) for name, layer in self.layers.items()}
        self.declarations = carry_over(source, settings.dialect)
        self.inventory = take_inventory(source)
        self.card = model_card(source.folder, self.inventory.card, settings)
        self._plan_files(layers)
        self.windows: Tensor | None = None
        self.text_notes: list[str] = []
        if settings.calibration is not None:
            self._read_calibration(settings.calibration)
        self.total_bytes = sum(tensor.nbytes for tensor in source.tensors.values())

    def _plan_files(self, layers: list[StoredLayer]) -> None:
        self.side_files = side_files(self.source, self.inventory, self.layers)
        set_aside = {name for side in self.side_files if side.is_read for name in side.tensors}
        others = other_tensors(self.source, set(self.layers))
        self.others = {name: parts for name, parts in others.items() if name not in set_aside}
        self.copies = {str(name): self.source.folder / name for name in self.inventory.support}
        if self.inventory.card is not None:
            self.copies[SOURCE_CARD] = self.source.folder / self.inventory.card
        unconverted = [*self.others.items(), *(item for side in self.side_files for item in side.tensors.items())]
        passthrough.require_self_contained(name for name, _ in unconverted)
        matrices = [name for name, parts in unconverted if passthrough.outline_of(name, parts).ndim >= 2]
        self.kept = list(dict.fromkeys(name.removesuffix(".weight") for name in matrices))
        self.widened = [parts for _, parts in unconverted if "" not in parts]
        self.skipped = [layer.layout for layer in layers if layer.layout.name not in self.layers]
        self.skipped += [layout for side in self.side_files for layout in side.layouts]
        outlines = passthrough.into_shards(self.others)
        outlines += [output.layer_outline(self.settings, e.layout, e.bias_types) for e in self.experts.values()]
        self.shards = {
            f"model-{index:05}-of-{len(outlines):05}.safetensors": outline for index, outline in enumerate(outlines, 1)
        }
        self.shard_of_layer = dict(zip(self.layers, list(self.shards)[-len(self.layers) :], strict=True))
        self.indexed = self.shards | {side.name: side.outline for side in self.side_files if side.is_read}
        self.result_bytes = sum(tensor.nbytes for outline in self.indexed.values() for tensor in outline.values())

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

    def _check(self, layer: StoredLayer) -> None:
        layout, block = layer.layout, self.format.block
        if layer.is_packed:
            raise CheckpointError(
                f"{layout.name} is already quantized to FP4. "
                "Serve an FP4 model as it is, or convert from the 16-bit or FP8 original."
            )
        if layout.hidden % block or layout.intermediate % block:
            raise CheckpointError(
                f"{layout.name} is {layout.hidden} by {layout.intermediate}, and {self.settings.format} needs "
                f"multiples of {block}." + " Try --format nvfp4." * (block > 16)
            )

    def run(self, folder: Path, advance: Callable[[int], None]) -> Summary:
        """`advance` is told how many more bytes of the source are done."""
        weight_files = [*self.shards, *(side.name for side in self.side_files)]
        opened = open_destination(folder, self.source.folder, self._identity(), weight_files)
        with opened as destination, torch.inference_mode():
            earlier = self._describe_earlier(destination) if destination.was_whole else None
            for shard in list(self.shards)[: -len(self.layers)]:
                self._copy(destination, shard, {name: self.others[name] for name in self.shards[shard]}, advance)
            for side in self.side_files:
                if side.is_widened:
                    self._copy(destination, side.name, side.tensors, advance)
                elif not destination.finished(side.name):
                    destination.copy_weights(side.name, self.source.folder / side.name)
            pending = []
            for name, shard in self.shard_of_layer.items():
                if destination.finished(shard):
                    advance(self._bytes_of(name))
                else:
                    pending.append(name)
            if pending and self.windows is not None:
                self._convert_with_text(destination, pending, self.windows, advance)
            else:
                for name in pending:
                    self._write_layer(destination, name, self._round(name), advance)
            if earlier:
                destination.restore_config()
            else:
                self._finish(destination)
            return self._summary(destination, earlier)

    def _convert_with_text(
        self, destination: Destination, pending: list[str], windows: Tensor, advance: Callable[[int], None]
    ) -> None:
        from fp4_moe_plugin.convert import calibration

        def visit(inputs: calibration.LayerInputs) -> None:
            if (name := inputs.experts.layout.name) not in pending:
                return
            pending.remove(name)
            uses_gptq = self.settings.method == "gptq"
            rounded: Rounded = calibration.round_with_gptq(inputs, self.format) if uses_gptq else self._round(name)
            if self.settings.has_input_scales:
                rounded = calibration.with_input_scales(rounded, inputs.largest)
            self._write_layer(destination, name, rounded, advance)

        calibration.calibrate(self.source, windows, self.device, visit)
        if pending:
            raise InputError(f"The calibration text never reached {pending[0]}. Convert with --ignore {pending[0]}.")

    def _round(self, layer: str) -> Iterator[tuple[dict[str, Tensor], ConvertedExpert]]:
        # Once glibc has freed a block this large, it keeps the temporaries' pages, instead of faulting each in anew.
        torch.empty(31 * 2**20, dtype=torch.uint8)
        for expert in range(self.experts[layer].layout.num_experts):
            matrices, biases = self.experts[layer].read(expert)
            matrices = {projection: matrix.to(self.device) for projection, matrix in matrices.items()}
            yield matrices, ConvertedExpert(round_expert(matrices, self.format, self.settings.method != "rtn"), biases)

    def _copy(
        self,
        destination: Destination,
        shard: str,
        tensors: dict[str, passthrough.Parts],
        advance: Callable[[int], None],
    ) -> None:
        if destination.finished(shard):
            advance(sum(part.nbytes for parts in tensors.values() for part in parts.values()))
            return
        outline = {name: passthrough.outline_of(name, parts) for name, parts in tensors.items()}
        with destination.shard(shard, outline, {}) as writer:
            for name, parts in tensors.items():
                passthrough.copy_tensor(name, parts, self.block, writer, advance)

    def _write_layer(
        self, destination: Destination, layer: str, rounded: Rounded, advance: Callable[[int], None]
    ) -> None:
        layout, shard = self.experts[layer].layout, self.shard_of_layer[layer]
        notes: Json = {"layer": layer}
        error = size = 0.0
        step = self._bytes_of(layer) // layout.num_experts
        with destination.shard(shard, self.shards[shard], notes) as writer:
            for expert, (matrices, converted) in enumerate(rounded):
                for name, tensor in output.expert_tensors(self.settings.dialect, layout, expert, converted):
                    writer.append(name, tensor)
                for projection, q in converted.weights.items():
                    assert q.scales is not None
                    original = matrices[projection][::_ERROR_SAMPLE].double()
                    decoded = replace(q, data=q.data[::_ERROR_SAMPLE], scales=q.scales[::_ERROR_SAMPLE]).dequantize()
                    error += torch.dist(decoded.double(), original).item() ** 2
                    size += original.norm().item() ** 2
                advance(step)
            notes["error"] = math.sqrt(error / size) if size else 0.0

    def _finish(self, destination: Destination) -> None:
        for name, original in self.copies.items():
            destination.add_file(name, original.read_bytes())
        destination.add_file(CARD, self.card.encode())
        weight_map = dict(sorted((name, shard) for shard, outline in self.indexed.items() for name in outline))
        destination.write_json(INDEX, {"metadata": {"total_size": self.result_bytes}, "weight_map": weight_map})
        modules = Modules(self.kept, converted=[layer.layout for layer in self.layers.values()], skipped=self.skipped)
        configs = output.configs(self.source.config, self.settings, self.declarations.carried, modules)
        for name, config in configs.items():
            destination.write_json(name, config)

    def _describe_earlier(self, destination: Destination) -> Earlier:
        config = destination.config()
        activations = declaration_of(config, quantization_config(config)).scheme(next(iter(self.layers))).activations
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
        return Earlier(activations, differing, sorted(foreign - {RECORD, ".git"}), destination.has_digests)

    def _summary(self, destination: Destination, earlier: Earlier | None) -> Summary:
        notes = {layer: destination.finished(shard) or {} for layer, shard in self.shard_of_layer.items()}
        were_fp8 = all("weight" in parts and parts["weight"].dtype.is_floating_point for parts in self.widened)
        return Summary(
            bytes_before=self.total_bytes,
            bytes_after=self.result_bytes,
            bytes_converted=sum(map(self._bytes_of, self.layers)),
            errors={layer: notes[layer].get("error", math.nan) for layer in notes},
            kept=self.kept,
            widened=len(self.widened),
            widened_from="FP8" if were_fp8 else "quantized",
            text_notes=self.text_notes,
            declarations=self.declarations,
            copied=sorted([*self.copies, *(side.name for side in self.side_files)]),
            left_behind=self.inventory.left_behind,
            replaced=destination.replaced,
            earlier=earlier,
        )

    def _bytes_of(self, layer: str) -> int:
        return sum(tensor.nbytes for _, tensor in self.layers[layer].entries)

    def _identity(self) -> Json:
        """Sizes and times stand in for the weights, which would take as long to hash as to convert."""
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
