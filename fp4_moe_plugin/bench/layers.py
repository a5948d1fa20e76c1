"""Timing MoE layers on the same weights, tokens and routings. Each result is checked before it is timed."""

import functools
import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Protocol

import torch
from torch import Tensor

from fp4_moe_kernels.target import target_of
from fp4_moe_plugin.bench.checks import FP4_TOLERANCE, FP8_TOLERANCE, Check
from fp4_moe_plugin.bench.ggml import Ggml
from fp4_moe_plugin.bench.llama_cpp import LlamaCppLayers
from fp4_moe_plugin.bench.memory import cold_copies
from fp4_moe_plugin.bench.report import LLAMA_CPP, Timing, is_ours, note
from fp4_moe_plugin.bench.shapes import RouterOutput, Shape, random_tokens, routings
from fp4_moe_plugin.bench.standalone import StandaloneLayer, moe_layer, warm_up
from fp4_moe_plugin.bench.timing import Machine
from fp4_moe_plugin.bench.turns import Step, microseconds_in_turns
from fp4_moe_plugin.bench.weights import bench_weights


class Contender(Protocol):
    """The copies of one backend's layer."""

    kernel: str

    def checked_steps(self, check: Check, cases: Sequence[RouterOutput]) -> list[Step]:
        """Pass `check`, then give a call on its tokens for each routing and, within that, each copy."""


def time_layers(
    name: str,
    shape: Shape,
    backends: Sequence[str],
    tokens: Sequence[int],
    skewed: bool,
    machine: Machine,
    device: torch.device,
    ggml: Ggml | None = None,
    options: Mapping[str, str] | None = None,
) -> Iterator[Timing]:
    """Each timing as soon as it is taken. A peer that fails is left out with a note; a failure of ours is raised."""
    gc.collect()  # the layers of the last call are in reference cycles
    torch.cuda.empty_cache()
    weights = bench_weights(shape, device)
    copies = cold_copies(shape.weight_bytes, device)
    if copies is None:
        note(f"{name} is so small that its weights are read from the cache.")
        copies = 1
    contenders: dict[str, Contender] = {}

    @contextmanager
    def leaving_out_on_failure(backend: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_ours(backend):
                raise
            contenders.pop(backend, None)
            peer = backend if backend == LLAMA_CPP else f"vLLM's {backend} backend"
            note(f"{peer} is left out for {name}: {' '.join(str(error).split()) or type(error).__name__}")

    with ExitStack() as stack:
        for backend in backends:
            with leaving_out_on_failure(backend):
                if backend == LLAMA_CPP:
                    assert ggml is not None
                    contenders[backend] = stack.enter_context(closing(LlamaCppLayers(ggml, shape, weights, copies)))
                else:
                    layers = [
                        stack.enter_context(moe_layer(shape, weights, backend, max(tokens), options))
                        for _ in range(copies)
                    ]
                    contenders[backend] = _VllmLayers(backend, layers, shape, max(tokens), device)
                note(f"{name} on {backend}: kernel {contenders[backend].kernel}.")
        for count in tokens:
            if not contenders:
                return
            cases = routings(shape, count, skewed, device)
            check = Check(weights, shape.function, random_tokens(shape, count, device), cases[0])
            steps = {}
            for backend in list(contenders):
                with leaving_out_on_failure(backend):
                    steps[backend] = contenders[backend].checked_steps(check, cases)
            times = {}
            with leaving_out_on_failure(backends[-1]):  # on a GPU it is the only one, and capturing it can fail
                times = microseconds_in_turns(steps, device)
            for backend, us in times.items():
                yield Timing(name, backend, count, us, machine.floor_us(shape, cases))


def _call(layer: StandaloneLayer, x: Tensor, routing: RouterOutput) -> Tensor:
    """Some of vLLM's GPU backends cannot be timed without their top-k, so on a GPU every backend's time includes it."""
    if x.is_cuda:
        return layer.from_logits(x, routing.logits)
    return layer.from_routed(x, routing.weights, routing.ids)


class _VllmLayers:
    """Ours or one of vLLM's backends, built and called through vLLM's MoE layer."""

    def __init__(
        self, backend: str, layers: Sequence[StandaloneLayer], shape: Shape, max_tokens: int, device: torch.device
    ) -> None:
        self.backend = backend
        self.layers = layers
        self.kernel = self.layers[0].kernel
        if not is_ours(backend):  # this also grows vLLM's workspace, which must not move under a CUDA graph
            x = self._padded(random_tokens(shape, max_tokens, device))
            routing = routings(shape, max_tokens, False, device)[0]
            warm_up(functools.partial(_call, self.layers[0], x, routing), max_tokens)

    def _padded(self, x: Tensor) -> Tensor:
        """Always a copy, since some backends write to their input."""
        return torch.nn.functional.pad(x, (0, self.layers[0].width - x.shape[1])).clone()

    def checked_steps(self, check: Check, cases: Sequence[RouterOutput]) -> list[Step]:
        output = _call(self.layers[0], self._padded(check.x), check.routing)[:, : check.x.shape[1]]
        if is_ours(self.backend):
            experts = self.layers[0].experts.fp4_experts
            check.whole(self.backend, output, FP4_TOLERANCE if "fp4" in experts.activations else FP8_TOLERANCE)
            check.halves(self.backend, experts)
        else:
            check.whole(
                self.backend, output, FP4_TOLERANCE if target_of(output.device).has_fp4_cores else FP8_TOLERANCE
            )
        x = self._padded(check.x)
        return [functools.partial(_call, layer, x, case) for case in cases for layer in self.layers]
