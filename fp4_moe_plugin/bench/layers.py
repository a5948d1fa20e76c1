"""Timing MoE layers from routed tokens to combined output. Each result is checked before it is timed."""

import functools
import gc
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fp4_moe_kernels import ExpertWeights
from fp4_moe_kernels.backends.gpu.layer import TritonLayer
from fp4_moe_kernels.backends.reference import ReferenceLayer
from fp4_moe_kernels.backends.selfcheck import KernelMismatchError, compare
from fp4_moe_kernels.formats.spec import FORMATS, NVFP4_RANGE
from fp4_moe_kernels.synthetic import random_weights
from fp4_moe_kernels.target import target_of
from fp4_moe_plugin.bench.report import Timing
from fp4_moe_plugin.bench.shapes import Routing, Shape, routings
from fp4_moe_plugin.bench.timing import Machine, microseconds
from fp4_moe_plugin.serving.internals import activation_of
from fp4_moe_plugin.serving.standalone import moe_layer

_CHECKED_TOKENS = 8


def time_layers(
    name: str, shape: Shape, backends: Sequence[str], tokens: Sequence[int], skewed: bool, machine: Machine,
    device: torch.device,
) -> Iterator[Timing]:  # fmt: skip
    weights = _weights(shape, device)
    for backend in backends:
        try:
            with moe_layer(shape, weights, backend, max(tokens)) as layer:
                check, timings = _Checker(layer, weights, backend), []
                for count in sorted(tokens, reverse=True):  # vLLM's workspace grows once, before any graph
                    x = torch.randn(
                        count, shape.hidden, generator=torch.Generator(device).manual_seed(0), device=device
                    )
                    x, cases = x.bfloat16(), routings(shape, count, skewed, device)
                    padded = torch.nn.functional.pad(x, (0, layer.moe_config.hidden_dim - shape.hidden))
                    check(x, cases[0], _call(layer, padded.clone(), cases[0])[:, : shape.hidden])
                    us = microseconds([functools.partial(_call, layer, padded, case) for case in cases], device)
                    timings.append(Timing(name, backend, count, us, machine.floor_us(shape, cases)))
            yield from reversed(timings)
        except Exception as error:
            if backend.startswith("fp4_moe"):
                raise
            print(f"vLLM's {backend} backend is left out for {name}: {error}", file=sys.stderr)
        layer = check = None  # type: ignore[assignment]
        gc.collect()
        torch.cuda.empty_cache()


def _weights(shape: Shape, device: torch.device) -> ExpertWeights:
    weights = random_weights(
        shape.weights, shape.experts, shape.hidden, shape.intermediate, torch.Generator(device).manual_seed(0),
        gated=shape.gated, bias=torch.bfloat16 if shape.is_gpt_oss else None,
        input_scales=(NVFP4_RANGE / 16, NVFP4_RANGE / 128),
    )  # fmt: skip
    if weights.gate is None:
        return weights
    return replace(weights, up=replace(weights.up, global_scales=weights.gate.global_scales))  # as vLLM assumes


def _call(layer: Any, x: Tensor, routing: Routing) -> Tensor:
    if layer.quant_method.is_monolithic:
        return layer.forward_monolithic(x, routing.logits)
    return layer.forward_modular(x, routing.weights, routing.ids)


class _Checker:
    """Every backend against the reference with unquantized activations; our kernels also half by half."""

    def __init__(self, layer: Any, weights: ExpertWeights, backend: str) -> None:
        activation, ours = activation_of(layer.moe_config), getattr(layer, "fp4_experts", None)
        self.backend, self.exact = backend, ReferenceLayer(weights, activation, FORMATS["bf16"])
        self.pair: tuple[TritonLayer, ReferenceLayer] | None = None
        if ours is not None and isinstance(ours.layer, TritonLayer):
            self.pair = ours.layer, ReferenceLayer(weights, activation, ours.activation_format)
        rounds_to_fp4 = target_of(weights.device).has_fp4_cores if ours is None else "fp4" in ours.activations
        self.tolerance = 0.35 if rounds_to_fp4 else 0.12  # what rounding the activations can cost

    def __call__(self, x: Tensor, routing: Routing, out: Tensor) -> None:
        sample = slice(None, None, -(len(x) // -_CHECKED_TOKENS))
        want = self.exact(x[sample], routing.weights[sample], routing.ids[sample], None).float()
        error = ((out[sample].float() - want).norm() / want.norm()).item()
        if not (error < self.tolerance and out.isfinite().all()):
            raise KernelMismatchError(f"{self.backend} is off by {error:.0%} on {len(x)} tokens")
        if self.pair and not torch.equal(compare(*self.pair, x, routing.weights, routing.ids, tokens=sample), out):
            raise KernelMismatchError(f"two runs of {self.backend} differ on {len(x)} tokens")
