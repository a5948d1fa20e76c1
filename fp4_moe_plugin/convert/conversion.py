"""A conversion from start to end."""

import filecmp
import hashlib
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from fp4_moe_kernels.target import default_device
from fp4_moe_plugin.audit import source_layers
from fp4_moe_plugin.checkpoint.config import WRITABLE_DIALECTS, declaration_of, is_gpt_oss, quantization_config
from fp4_moe_plugin.checkpoint.dense import DenseExperts, declared_scale_block, other_tensors
from fp4_moe_plugin.checkpoint.dialects.base import Json
from fp4_moe_plugin.checkpoint.dialects.exclusions import Modules
from fp4_moe_plugin.checkpoint.dialects.writable import Contents
from fp4_moe_plugin.checkpoint.files import INDEX, Checkpoint
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.checkpoint.layout import LayerLayout
from fp4_moe_plugin.convert.allocation import Allocation, Precision
from fp4_moe_plugin.convert.card import model_card
from fp4_moe_plugin.convert.declarations import carry_over, result_configs
from fp4_moe_plugin.convert.destination import RECORD, Destination, open_destination
from fp4_moe_plugin.convert.inventory import CARD, take_inventory
from fp4_moe_plugin.convert.plan import FilePlan
from fp4_moe_plugin.convert.report import Earlier, Summary
from fp4_moe_plugin.convert.rounded import layer_outline
from fp4_moe_plugin.convert.settings import Settings, choose_layers
from fp4_moe_plugin.convert.sizing import Sizer
from fp4_moe_plugin.convert.survey import Survey
from fp4_moe_plugin.convert.text import CalibrationText
from fp4_moe_plugin.convert.weights import WeightWriter
from fp4_moe_plugin.errors import CheckpointError, InputError


class Conversion:
    def __init__(self, source: Checkpoint, settings: Settings) -> None:
        """Checks all that can be checked without reading the experts."""
        self.source = source
        scale_block = declared_scale_block(source)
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
        self.experts = {name: DenseExperts(layer, scale_block) for name, layer in self.layers.items()}

        self.source_settings = carry_over(source, self.dialect)
        self.inventory = take_inventory(source)
        self.card = model_card(source.folder, self.inventory.card, settings)
        self.allocation = Allocation(experts=dict.fromkeys(self.layers, "fp4"), fp8_linears=[])
        self.plan = self._plan()
        self.sizer = None if settings.size is None else Sizer(source, settings, self.experts, self.plan)
        self.text = CalibrationText(source, settings, self.device)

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
            survey = Survey(self.source, self.text, self.settings.method == "gptq", self.device, Path(scratch))
            if (sizer := self.sizer) is not None:
                self.allocation = destination.allocation(lambda: sizer.allocate(survey))
                self.plan = self._plan()
            destination.check_shards(self.plan.weight_files)
            earlier = self._describe_earlier(destination) if destination.was_whole else None
            WeightWriter(
                self.source, self.settings, self.layers, self.allocation, self.plan, survey, destination, self.device
            ).write(self.text)
            if earlier:
                destination.restore_config()
            else:
                self._finish(destination)
            return self._summary(destination, earlier)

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
            bytes_before=sum(tensor.nbytes for tensor in self.source.tensors.values()),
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
