"""The one place where a layer's collected tensors become an `Fp4Experts`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from fp4_moe_kernels import Activation, ExpertWeights, Fp4Experts, Tiles, Usage
from fp4_moe_kernels.experts import best_gemm, cpu_kernel_for
from fp4_moe_kernels.formats.spec import get_format
from fp4_moe_kernels.synthetic import random_weights
from fp4_moe_kernels.target import target_of, uses_triton
from fp4_moe_plugin.choices import AUTO
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.loading.collector import Collector, count_tensors
from fp4_moe_plugin.loading.options import Choice, Options, choose_activations, needs_input_scales
from fp4_moe_plugin.loading.share import width_per_rank
from fp4_moe_plugin.loading.tile_file import TunedShape, gpu_name, read_tiles


@dataclass(frozen=True)
class LayerSettings:
    """What the model and the engine decide about a layer. The first four are arguments of `Fp4Experts`.

    bias_dtype: the type that biases are given; by default they keep the checkpoint's.
    device: where the layer runs; by default, where its tensors were collected.
    on_host: it runs on the CPU in a server whose other layers are on a GPU, so the options for those do not apply.
    """

    activation: Activation
    usage: Usage
    weights_inputs: bool = False
    batch_invariant: bool = False
    bias_dtype: torch.dtype | None = None
    device: torch.device | None = None
    on_host: bool = False


class BuiltLayer(NamedTuple):
    experts: Fp4Experts
    reason: str  # for the format of its activations
    num_tensors: int  # that make up its weights, as a `Collector` counts them, without input scales


def build_layer(collector: Collector, options: Options, settings: LayerSettings, *, dummy: bool = False) -> BuiltLayer:
    """Raises a `CheckpointError` if the collected tensors are not a sound layer. With `dummy`, weights are random."""
    if settings.on_host:
        options = replace(options, backend="torch" if options.backend == "torch" else "cpu", tiles=AUTO)
    device = settings.device or collector.device
    target = target_of(device, options.backend)
    choice = choose_activations(options.activations, collector.scheme, target)
    if settings.on_host and cpu_kernel_for(get_format(choice.activations)) != "cpu":
        choice = Choice("bf16", f"the CPU has no fast kernel for {choice.activations}")
    if dummy:
        weights = _dummy_weights(collector, settings)
    else:
        weights = collector.finish(static=needs_input_scales(choice.activations), bias_dtype=settings.bias_dtype)
    weights = weights.to(device)
    usage = settings.usage
    if not target.is_gpu:  # nothing is compiled for each size of batch, so the sizes need no rehearsal
        usage = replace(usage, max_tokens=None)
    experts = Fp4Experts(
        weights,
        choice.activations,
        activation=settings.activation,
        backend=options.backend,
        gemm=options.gemm,
        tiles=_tuned_tiles(options, weights, choice.activations, usage),
        usage=usage,
        batch_invariant=settings.batch_invariant,
        weights_inputs=settings.weights_inputs,
    )
    return BuiltLayer(experts, choice.reason, count_tensors(weights))


def _tuned_tiles(options: Options, weights: ExpertWeights, activations: str, usage: Usage) -> dict[range, Tiles] | None:
    if options.tiles == AUTO:
        return None
    target = target_of(weights.device, options.backend)
    if not uses_triton(options.backend, target):
        raise InputError("The option tiles is for the triton backend, on a GPU. Leave it out.")
    gemm = best_gemm(target, get_format(weights.format), get_format(activations), options.gemm)
    shape = TunedShape.of(weights, usage.top_k, gemm)
    return read_tiles(Path(options.tiles), gpu_name(weights.device), shape, usage.num_ids or weights.num_experts)


def _dummy_weights(collector: Collector, settings: LayerSettings) -> ExpertWeights:
    layout = collector.layout
    return random_weights(
        format=collector.scheme.weights,
        num_experts=collector.share.num_local,
        hidden=layout.hidden,
        intermediate=width_per_rank(layout.intermediate, collector.share.tp_size),
        generator=torch.Generator(collector.device).manual_seed(0),
        gated=layout.gated,
        bias=settings.usage.dtype if layout.biased else None,
        input_scales=(1.0, 1.0),
    )
