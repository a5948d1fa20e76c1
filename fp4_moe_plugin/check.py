"""`fp4-moe check`: the start-up's own checks on the whole model, without reading the packed weights."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from rich.filesize import decimal

from fp4_moe_kernels import Activation
from fp4_moe_kernels.backends.gpu.schedule import LayerShape
from fp4_moe_kernels.experts import best_gemm, check_sizes, cpu_kernel_for
from fp4_moe_kernels.formats.spec import FORMATS, get_format
from fp4_moe_kernels.target import Target
from fp4_moe_plugin.audit import Audit
from fp4_moe_plugin.checkpoint.config import declaration_of, top_k_of
from fp4_moe_plugin.checkpoint.dialects.base import Role, Scheme
from fp4_moe_plugin.checkpoint.families import why_unservable
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.checkpoint.findings import Findings
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.checkpoint.structure import faults_of_experts
from fp4_moe_plugin.checkpoint.values import non_finite
from fp4_moe_plugin.display import table_lines
from fp4_moe_plugin.errors import printable
from fp4_moe_plugin.loading.collector import Collector, LayerLayout
from fp4_moe_plugin.loading.load import check_experts
from fp4_moe_plugin.loading.options import choose_activations, needs_input_scales

_TARGETS = {
    "Blackwell": Target(True, 100),
    "Hopper": Target(True, 90),
    "other GPUs": Target(True, 80),
    "CPU": Target(False),
}
_FAR = 1000  # times the layer's median, for a global scale


@dataclass
class Report(Findings):
    lines: list[str] = field(default_factory=list)  # what the model holds, and how it would run


def check_model(model: str) -> Report:
    checkpoint = Checkpoint(model)
    audit = Audit(checkpoint)
    declaration = declaration_of(checkpoint.config, checkpoint.quantization)
    layers = audit.layers
    report = Report(problems=audit.surplus_layers())
    if reason := why_unservable(checkpoint.config):
        report.problems.append(reason)
    report.extend(audit.shapes())
    report.extend(audit.declarations())
    report.problems += audit.non_finite()
    if any(layer.activation is None and not layer.is_draft for layer in layers):
        report.unchecked.append("that fp4_moe has the experts' activation: only vLLM's code for this model can tell")
    kinds: dict[tuple[Scheme, LayerLayout, bool], list[StoredLayer]] = defaultdict(list)
    for layer in layers:
        name = layer.layout.name
        if declaration.dialect and not layer.is_packed:
            report.lines.append(f"{name} is not FP4, so vLLM's own kernels serve it.")
            report.problems += faults_of_experts(layer)
            report.problems += non_finite(tensor for _, tensor in layer.entries)
            continue
        collector = check_experts(checkpoint, declaration, layer)
        scheme = declaration.scheme(name)
        problems = collector.problems(static=needs_input_scales(scheme.activations))
        try:
            check_sizes(1, layer.layout.hidden, layer.layout.intermediate, top_k_of(checkpoint.config) or 1)
        except ValueError as error:
            problems.append(f"{name}: {error}")
        report.problems += problems
        report.doubts += _doubts(collector, scheme, problems)
        biased = any(each.suffix == "bias" for each, _ in layer.entries)
        kinds[collector.scheme, replace(layer.layout, name=""), biased].append(layer)

    dialect = declaration.dialect.name if declaration.dialect else "unquantized; the experts become NVFP4 as they load"
    family = printable(str(checkpoint.config.get("model_type")))
    report.lines.insert(0, f"Model: {family}, {len(layers)} MoE layers. Dialect: {dialect}.")
    counted = sum(tensor.nbytes for group in kinds.values() for layer in group for _, tensor in layer.entries)
    rest, on_device = sum(tensor.nbytes for tensor in checkpoint.tensors.values()) - counted, 0
    for (scheme, layout, biased), group in kinds.items():
        report.lines += _describe(scheme, layout, biased, len(group), top_k_of(checkpoint.config))
        on_device += len(group) * _device_bytes(scheme, layout)
    report.lines.append(
        f"Memory for weights: {decimal(on_device + rest)} ({decimal(on_device)} of experts and {decimal(rest)} of "
        "the rest), before the KV cache and scratch."
    )
    report.lines += [printable(f"Not checked: {line}.") for line in report.unchecked]
    report.problems = list(dict.fromkeys(report.problems))
    return report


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
        yield from (f"{fault}; only nvfp4_static needs it" for fault in collector.problems(True) if fault not in known)


def _describe(scheme: Scheme, layout: LayerLayout, biased: bool, count: int, top_k: int | None) -> Iterator[str]:
    traits = [f"hidden {layout.hidden}", f"intermediate {layout.intermediate}", *[f"top-{top_k}"] * bool(top_k)]
    traits += ["gated" if layout.gated else "no gate", *["with biases"] * biased]
    yield f"{count} layers of {layout.num_experts} experts: {', '.join(traits)}."
    yield f"  Weights: {scheme.weights}. Declared activations: {scheme.activations}."
    rows = [["  auto chooses, on", "activations", "kernel"]]
    for name, target in _TARGETS.items():
        activations, _ = choose_activations("auto", scheme, target)
        format = get_format(activations)
        kernel = best_gemm(target, FORMATS[scheme.weights], format).name if target.is_gpu else cpu_kernel_for(format)
        rows.append([f"  {name}", activations, kernel])
    yield from table_lines(rows)


def _device_bytes(scheme: Scheme, layout: LayerLayout) -> int:
    """On a GPU, with its padding and row scales."""
    weights = FORMATS[scheme.weights]
    gemm = best_gemm(_TARGETS["Hopper"], weights, FORMATS["fp8"])
    shape = LayerShape(gemm, layout.hidden, layout.intermediate, layout.num_experts, Activation(gated=layout.gated))
    sizes = (
        ((1 + layout.gated) * shape.activated_width, shape.padded_hidden),
        (shape.padded_hidden, shape.padded_intermediate),
    )
    return layout.num_experts * sum(n * (k // 2 + k // weights.block + 4) for n, k in sizes)
