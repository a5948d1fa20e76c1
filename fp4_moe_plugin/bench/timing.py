"""Timing a step, and the floor that this machine's memory and arithmetic set for it."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_plugin.bench.shapes import RouterOutput, Shape

_CPU_SECONDS = 0.5


def microseconds(steps: Sequence[Callable[[], object]], device: torch.device) -> float:
    """The median time of one step. On a GPU all are replayed as one CUDA graph, as vLLM runs them."""
    steps[0]()
    times: list[float] = []
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for step in steps:
                step()
        for _ in range(9):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1e3 / len(steps))
        return statistics.median(times[2:])
    while sum(times) < _CPU_SECONDS and len(times) < 200:
        began = time.perf_counter()
        steps[len(times) % len(steps)]()
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e6


@dataclass(frozen=True)
class Machine:
    """Rates measured in this run.

    On a GPU: negating a large tensor, counting bytes read and written, and a large BF16 product.
    On a CPU: see `cpu_rates`.
    """

    bytes_per_us: float
    flops_per_us: float

    @classmethod
    def measure(cls, device: torch.device) -> "Machine":
        if device.type == "cpu":
            from fp4_moe_plugin.bench import cpu_rates  # a GPU's benchmark need not import Numba

            return cls(cpu_rates.read_bytes_per_us(), cpu_rates.flops_per_us())
        side = 8192
        source, target = torch.rand(2, 2**28, dtype=torch.float32, device=device)
        matrix = torch.randn(side, side, dtype=torch.bfloat16, device=device)
        # In a CUDA graph, `copy_` is not a kernel, and moves only 2.4 TB/s on an H100.
        pass_us = microseconds([lambda: torch.neg(source, out=target)], device)
        product_us = microseconds([lambda: matrix @ matrix], device)
        return cls(bytes_per_us=2 * source.nbytes / pass_us, flops_per_us=2 * side**3 / product_us)

    def floor_us(self, shape: Shape, cases: Sequence[RouterOutput]) -> float:
        """The larger of reading each routed expert once, and the arithmetic."""
        tokens = len(cases[0].ids)
        touched = statistics.mean(case.ids.unique().numel() for case in cases)
        moved = touched * shape.expert_size * (1 / 2 + 1 / FORMATS[shape.weights].block) + 4 * tokens * shape.hidden
        return max(moved / self.bytes_per_us, 2 * tokens * shape.top_k * shape.expert_size / self.flops_per_us)
