"""`fp4-moe check`: the start-up's own checks on the whole model, without reading the packed weights."""

import itertools
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from rich.filesize import decimal

from fp4_moe_kernels import Activation
from fp4_moe_kernels.backends.gpu.schedule import LayerShape
from fp4_moe_kernels.experts import best_gemm, check_sizes, cpu_kernel_for
from fp4_moe_kernels.formats.spec import FORMATS, get_format
from fp4_moe_kernels.target import Target
from fp4_moe_plugin.audit import Audit
from fp4_moe_plugin.checkpoint.config import declaration_of, top_k_of
from fp4_moe_plugin.checkpoint.dialects.base import Role, Scheme, layer_key
from fp4_moe_plugin.checkpoint.families import why_unservable
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.checkpoint.findings import Findings
from fp4_moe_plugin.checkpoint.layout import LayerLayout
from fp4_moe_plugin.checkpoint.structure import faults_of_experts
from fp4_moe_plugin.checkpoint.values import non_finite
from fp4_moe_plugin.display import table_lines
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.loading.collector import Collector
from fp4_moe_plugin.loading.load import check_experts
from fp4_moe_plugin.loading.options import choose_activations, needs_input_scales

_TARGETS = {
    "Blackwell": Target(is_gpu=True, capability=100),
    "Hopper": Target(is_gpu=True, capability=90),
    "other GPUs": Target(is_gpu=True, capability=80),
    "CPU": Target(is_gpu=False),
}
# What a GPU keeps for the KV cache, scratch and CUDA itself.
_FREE_SHARE = 0.2
_LEAST_FREE_GIB = 3
_FAR = 1000  # times the layer's median, for a global scale


@dataclass(frozen=True)
class AutoChoice:
    """What `auto` chooses on one kind of device."""

    activations: str
    kernel: str


@dataclass(frozen=True)
class LayerGroup:
    """FP4 layers that are alike. `weights` is the format that they hold, and `activations` the one declared."""

    layers: list[str]
    num_experts: int
    hidden: int
    intermediate: int
    top_k: int | None
    gated: bool
    biased: bool
    weights: str
    activations: str
    auto: dict[str, AutoChoice]  # by kind of device


@dataclass(frozen=True)
class GpuFit:
    """host_layers: the fewest with which the weights fit on a GPU of `memory_gib`, or None if they never do."""

    memory_gib: float
    host_layers: int | None
    host_bytes: int


@dataclass
class CheckReport(Findings):
    """What a model holds and how it would run, beside its faults. The fields are those of `--json`."""

    model_type: str | None = None
    dialect: str | None = None  # None if it is unquantized
    moe_layers: int = 0
    groups: list[LayerGroup] = field(default_factory=list)
    not_fp4: list[str] = field(default_factory=list)  # the MoE layers that vLLM's own kernels serve
    expert_bytes: int = 0  # of the FP4 experts, on a GPU
    other_bytes: int = 0
    gpu: GpuFit | None = None  # only if its memory was given


def check_model(model: str, gpu_memory_gib: float | None = None) -> CheckReport:
    if gpu_memory_gib is not None and not 0 < gpu_memory_gib < math.inf:
        raise InputError(f"--gpu-memory takes the GiB of one GPU, such as 24, not {gpu_memory_gib:g}.")
    checkpoint = Checkpoint(model)
    audit = Audit(checkpoint)
    declaration = declaration_of(checkpoint.config, checkpoint.quantization)
    layers = audit.layers
    report = CheckReport(
        problems=audit.surplus_layers(),
        model_type=checkpoint.config.get("model_type"),
        dialect=declaration.dialect.name if declaration.dialect else None,
        moe_layers=len(layers),
        other_bytes=sum(tensor.nbytes for tensor in checkpoint.tensors.values()),
    )
    if reason := why_unservable(checkpoint.config):
        report.problems.append(reason)
    report.extend(audit.shapes())
    report.extend(audit.declarations())
    report.problems += audit.non_finite()
    if any(layer.activation is None and not layer.is_draft for layer in layers):
        report.unchecked.append("that fp4_moe has the experts' activation: only vLLM's code for this model can tell")
    top_k = top_k_of(checkpoint.config)
    alike: dict[tuple[Scheme, LayerLayout], list[str]] = defaultdict(list)  # the names of the layers of each kind
    for layer in layers:
        name = layer.layout.name
        if declaration.dialect and not layer.is_packed:
            report.not_fp4.append(name)
            report.problems += faults_of_experts(layer)
            report.problems += non_finite(tensor for _, tensor in layer.entries)
            continue
        collector = check_experts(checkpoint, declaration, layer)
        scheme = declaration.scheme(name)
        problems = collector.problems(static=needs_input_scales(scheme.activations))
        try:
            check_sizes(1, layer.layout.hidden, layer.layout.intermediate, top_k or 1)
        except ValueError as error:
            problems.append(f"{name}: {error}")
        report.problems += problems
        report.doubts += _doubts(collector, scheme, problems)
        biased = any(each.suffix == "bias" for each, _ in layer.entries)
        alike[collector.scheme, replace(layer.layout, name="", biased=biased)].append(name)
        report.other_bytes -= layer.nbytes

    layer_bytes: dict[str, int] = {}
    for (scheme, layout), names in alike.items():
        report.groups.append(_group(names, scheme, layout, top_k))
        layer_bytes |= dict.fromkeys(names, _device_bytes(scheme, layout))
    report.expert_bytes = sum(layer_bytes.values())
    if gpu_memory_gib is not None:
        movable = sorted(
            (key, size) for name, size in layer_bytes.items() if (key := layer_key(name)) and not key.is_draft
        )
        total = report.expert_bytes + report.other_bytes
        report.gpu = fit_on_gpu(gpu_memory_gib, total, [size for _, size in movable])
    report.problems = list(dict.fromkeys(report.problems))
    return report


def fit_on_gpu(memory_gib: float, total_bytes: int, layer_bytes: Sequence[int]) -> GpuFit:
    """layer_bytes: of each layer's experts, in the order in which `host_layers` takes them."""
    kept_free = max(_LEAST_FREE_GIB, _FREE_SHARE * memory_gib)
    excess = total_bytes - (memory_gib - kept_free) * 2**30
    for count, moved in enumerate(itertools.accumulate(layer_bytes, initial=0)):
        if moved >= excess:
            return GpuFit(memory_gib, host_layers=count, host_bytes=moved)
    return GpuFit(memory_gib, host_layers=None, host_bytes=sum(layer_bytes))


def _doubts(collector: Collector, scheme: Scheme, problems: list[str]) -> Iterator[str]:
    layout = collector.layout
    if collector.format not in (None, scheme.weights):
        yield f"{layout.name} is declared as {scheme.weights} but holds {collector.format}, and is served as that"
    yield from (f"{label} is zero throughout" for label in collector.all_zero)
    for projection in layout.projections:
        scales = collector.scalars(projection, Role.GLOBAL)
        middle = statistics.median(scales.values()) if scales else 1.0
        for expert, scale in scales.items():
            if not 1 / _FAR < scale / middle < _FAR:
                label = collector.label(projection, expert, Role.GLOBAL)
                yield f"{label} makes the weights {scale / middle:.3g} times those of the layer's median expert"
    if any(collector.scalars(projection, Role.INPUT) for projection in layout.projections):
        known = set(problems)
        yield from (
            f"{fault}; only nvfp4_static needs it" for fault in collector.problems(static=True) if fault not in known
        )


def _group(names: list[str], scheme: Scheme, layout: LayerLayout, top_k: int | None) -> LayerGroup:
    return LayerGroup(
        layers=names,
        num_experts=layout.num_experts,
        hidden=layout.hidden,
        intermediate=layout.intermediate,
        top_k=top_k,
        gated=layout.gated,
        biased=layout.biased,
        weights=scheme.weights,
        activations=scheme.activations,
        auto={device: _auto_choice(scheme, target) for device, target in _TARGETS.items()},
    )


def _auto_choice(scheme: Scheme, target: Target) -> AutoChoice:
    activations, _ = choose_activations("auto", scheme, target)
    format = get_format(activations)
    kernel = best_gemm(target, FORMATS[scheme.weights], format).name if target.is_gpu else cpu_kernel_for(format)
    return AutoChoice(activations, kernel)


def _device_bytes(scheme: Scheme, layout: LayerLayout) -> int:
    """The bytes of one layer's experts on a GPU, with their padding and row scales."""
    weights = FORMATS[scheme.weights]
    gemm = best_gemm(_TARGETS["Hopper"], weights, FORMATS["fp8"])
    shape = LayerShape(gemm, layout.hidden, layout.intermediate, layout.num_experts, Activation(gated=layout.gated))

    def matrix_bytes(outputs: int, inputs: int) -> int:
        return outputs * (inputs // 2 + inputs // weights.block + 4)  # a row's codes, block scales and FP32 scale

    up = matrix_bytes(shape.activated_width, shape.padded_hidden)
    gate = up if layout.gated else 0
    down = matrix_bytes(shape.padded_hidden, shape.padded_intermediate)
    return layout.num_experts * (gate + up + down)


def report_lines(report: CheckReport) -> Iterator[str]:
    """The report as text, but for its problems, which go to standard error."""
    dialect = report.dialect or "unquantized; the experts become NVFP4 as they load"
    yield f"Model: {report.model_type}, {report.moe_layers} MoE layers. Dialect: {dialect}."
    yield from (f"{name} is not FP4, so vLLM's own kernels serve it." for name in report.not_fp4)
    for group in report.groups:
        yield from _group_lines(group)
    yield (
        f"Memory for weights: {decimal(report.expert_bytes + report.other_bytes)} ({decimal(report.expert_bytes)} of "
        f"experts and {decimal(report.other_bytes)} of the rest), before the KV cache and scratch."
    )
    if report.gpu is not None:
        yield _gpu_line(report.gpu)
    yield from (f"Not checked: {line}." for line in report.unchecked)
    yield from (f"Suspicious: {doubt}" for doubt in report.doubts)
    if not report.problems:
        yield "No fault found in what could be checked." if report.unchecked else "No fault found."


def _gpu_line(fit: GpuFit) -> str:
    gpu = f"A GPU of {fit.memory_gib:g} GiB"
    if fit.host_layers is None:
        return f"{gpu} is too small even with every layer's experts on the host. Use more GPUs, or the CPU alone."
    if fit.host_layers == 0:
        return f"{gpu} needs no host layers."
    option = json.dumps({"fp4_moe": {"host_layers": fit.host_layers}})
    return f"{gpu} needs --additional-config '{option}', which keeps {decimal(fit.host_bytes)} in RAM."


def _group_lines(group: LayerGroup) -> Iterator[str]:
    traits = [f"hidden {group.hidden}", f"intermediate {group.intermediate}"]
    if group.top_k:
        traits.append(f"top-{group.top_k}")
    traits.append("gated" if group.gated else "no gate")
    if group.biased:
        traits.append("with biases")
    yield f"{len(group.layers)} layers of {group.num_experts} experts: {', '.join(traits)}."
    yield f"  Weights: {group.weights}. Declared activations: {group.activations}."
    rows = [["  auto chooses, on", "activations", "kernel"]]
    rows += [[f"  {device}", choice.activations, choice.kernel] for device, choice in group.auto.items()]
    yield from table_lines(rows)
