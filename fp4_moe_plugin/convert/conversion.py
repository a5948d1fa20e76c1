"""A conversion from start to end. It holds one expert, or one piece of another tensor, at a time."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from fp4_moe_kernels.target import default_device
from fp4_moe_plugin.audit import source_layers
from fp4_moe_plugin.checkpoint.config import is_gpt_oss
from fp4_moe_plugin.checkpoint.dense import DenseExperts, fp8_block, other_tensors
from fp4_moe_plugin.checkpoint.dialect import Json
from fp4_moe_plugin.checkpoint.files import INDEX, Checkpoint
from fp4_moe_plugin.checkpoint.layers import StoredLayer, find_layers
from fp4_moe_plugin.convert import output, passthrough
from fp4_moe_plugin.convert.destination import Destination, open_destination
from fp4_moe_plugin.convert.output import ConvertedExpert, Rounded
from fp4_moe_plugin.convert.rounding import WEIGHT_FORMATS, round_expert
from fp4_moe_plugin.convert.settings import Settings, choose_layers
from fp4_moe_plugin.errors import CheckpointError, InputError
from fp4_moe_plugin.text import read_text

_ERROR_SAMPLE = 32  # the reported error is measured on every 32nd row


@dataclass(frozen=True)
class Summary:
    bytes_before: int
    bytes_after: int
    bytes_converted: int
    errors: dict[str, float]  # RMS error over RMS weight, by layer
    kept: list[str]  # modules whose matrices are not quantized
    widened: int  # FP8 matrices among them, now BF16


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
        self.others = other_tensors(source, set(self.layers))
        outlines = passthrough.into_shards(self.others)
        outlines += [output.layer_outline(settings, e.layout, e.bias_types) for e in self.experts.values()]
        self.shards = {
            f"model-{index:05}-of-{len(outlines):05}.safetensors": outline for index, outline in enumerate(outlines, 1)
        }
        self.shard_of_layer = dict(zip(self.layers, list(self.shards)[-len(self.layers) :], strict=True))
        self.windows = None
        if settings.calibration is not None:
            text = read_text(settings.calibration)
            from fp4_moe_plugin.hf_model import Tokens  # Transformers takes seconds to import

            self.windows = Tokens(source).spread(text, settings.calibration, settings.calibration_tokens)
        self.total_bytes = sum(tensor.nbytes for tensor in source.tensors.values())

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
        with open_destination(folder, self.source.folder, self._identity()) as destination, torch.inference_mode():
            for shard in list(self.shards)[: -len(self.layers)]:
                self._copy(destination, shard, advance)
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
            return self._finish(destination)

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

    def _copy(self, destination: Destination, shard: str, advance: Callable[[int], None]) -> None:
        if destination.finished(shard):
            advance(sum(part.nbytes for name in self.shards[shard] for part in self.others[name].values()))
            return
        with destination.shard(shard, self.shards[shard], {}) as writer:
            for name in self.shards[shard]:
                passthrough.copy_tensor(name, self.others[name], self.block, writer, advance)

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

    def _finish(self, destination: Destination) -> Summary:
        passthrough.copy_files(self.source.folder, destination)
        tensors = {name: (shard, tensor) for shard, outline in self.shards.items() for name, tensor in outline.items()}
        size = sum(tensor.numel() * tensor.itemsize for _, tensor in tensors.values())
        weight_map = {name: shard for name, (shard, _) in sorted(tensors.items())}
        destination.write_json(INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})
        kept = [name.removesuffix(".weight") for name in self.others if tensors[name][1].ndim >= 2]
        skipped = [layer.layout for layer in find_layers(self.source) if layer.layout.name not in self.layers]
        for name, config in output.configs(self.source.config, self.settings, list(self.layers), kept, skipped).items():
            destination.write_json(name, config)
        errors = {layer: (destination.finished(shard) or {})["error"] for layer, shard in self.shard_of_layer.items()}
        widened = sum("" not in parts for parts in self.others.values())
        return Summary(self.total_bytes, size, sum(map(self._bytes_of, self.layers)), errors, kept, widened)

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
            "ignore": sorted(settings.ignore),
            "calibration": None if self.windows is None else hashlib.sha256(self.windows.numpy().data).hexdigest(),
        }
