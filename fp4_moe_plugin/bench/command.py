"""One run of `fp4-moe bench`."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch

from fp4_moe_plugin.display import check_plot_path, results_stream
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.serving import cpu

_GPU_SHAPES = ("qwen3-30b", "deepseek-tp8", "mixtral-8x7b", "gpt-oss-120b")
_GPU_TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 16384)
_MOST_TOKENS = 2**20


def bench(
    *, shapes: Sequence[str], weights: str | None, activations: Sequence[str], peers: Sequence[str],
    tokens: Sequence[int], skewed: bool, wire: bool, as_json: bool, plot: Path | None,
) -> None:  # fmt: skip
    """Empty lists take their defaults, which are smaller on a CPU."""
    has_gpu = cpu.has_gpu()
    os.environ.update(cpu.LOOPBACK | ({} if has_gpu else cpu.ENVIRONMENT))  # before Triton and vLLM are imported
    from fp4_moe_plugin.bench.report import plot_timings, timing_lines
    from fp4_moe_plugin.bench.shapes import parse_shape
    from fp4_moe_plugin.bench.timing import Machine
    from fp4_moe_plugin.options import Options

    device = torch.device("cuda:0" if has_gpu else "cpu")
    chosen = {name: parse_shape(name, weights) for name in shapes or (_GPU_SHAPES if has_gpu else ["granite-1b"])}
    tokens = sorted(set(tokens or (_GPU_TOKENS if has_gpu else _GPU_TOKENS[:4])))
    if not 0 < tokens[0] <= tokens[-1] <= _MOST_TOKENS:
        raise InputError(f"--tokens takes numbers from 1 to {_MOST_TOKENS}.")
    formats = [Options(name).activations for name in dict.fromkeys(activations or ("fp8", "bf16", "nvfp4"))]
    if wire and "auto" in formats:
        raise InputError("--wire times one format at a time. Name it, instead of auto.")
    check_plot_path(plot)
    where = torch.cuda.get_device_name(device) if has_gpu else f"CPU, {torch.get_num_threads()} threads"
    title = ", ".join([where, *(f"{name} {version(name)}" for name in ("torch", "triton", "vllm"))])

    with results_stream() as results:
        notes = sys.stderr if as_json else results
        print(title, file=notes)
        if not has_gpu:
            print("No GPU: this times the CPU path, where vLLM has no FP4 backend to compare with.", file=notes)
        machine, timings = Machine.measure(device), []
        for name, shape in chosen.items():
            if wire:
                from fp4_moe_plugin.bench.wire import time_wire

                measured = time_wire(name, shape, formats, tokens, machine, device)
            else:
                from fp4_moe_plugin.bench.layers import time_layers

                backends = [*dict.fromkeys(["auto"] * has_gpu + [*peers]), *(f"fp4_moe-{name}" for name in formats)]
                measured = time_layers(name, shape, backends, tokens, skewed, machine, device)
            for timing in measured:
                timings.append(timing)
                if as_json:
                    print(json.dumps(asdict(timing)), file=results)
        if not as_json:
            print("", *timing_lines(timings), sep="\n", file=results)
    if plot:
        plot_timings(timings, title, plot)
