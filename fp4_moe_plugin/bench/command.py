"""One run of `fp4-moe bench`."""

import json
import os
import shlex
import sys
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch

from fp4_moe_plugin.bench.ggml import Ggml
from fp4_moe_plugin.bench.memory import require_room
from fp4_moe_plugin.bench.report import LLAMA_CPP, Timing, mean_lines, note, plot_timings, shape_tables
from fp4_moe_plugin.display import check_plot_path, results_stream
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.serving.cpu import uses_gpu
from fp4_moe_plugin.serving.vllm import cpu

_GPU_SHAPES = ("qwen3-30b", "deepseek-tp8", "mixtral-8x7b", "gpt-oss-120b")
_GPU_TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 16384)
_GPU_ACTIVATIONS = ("fp8", "bf16", "nvfp4")
_CPU_SHAPES = ("granite-1b",)
_CPU_TOKENS = (1, 8, 64, 512)
_CPU_ACTIVATIONS = ("bf16", "nvfp4")
_TUNED_TOKENS = tuple(2**power for power in range(14))
_MOST_TOKENS = 2**20


def bench(
    *,
    shapes: Sequence[str],
    weights: str | None,
    activations: Sequence[str],
    peers: Sequence[str],
    llama_cpp: Path | None,
    tokens: Sequence[int],
    skewed: bool,
    wire: bool,
    options: Mapping[str, str],
    as_json: bool,
    plot: Path | None,
) -> None:
    """Empty lists take their defaults. `options` are the plugin's, besides the activations.

    If one of our layers fails, the rest are timed, and the exit status is 1.
    """
    has_gpu = uses_gpu()
    os.environ.update(cpu.LOOPBACK | ({} if has_gpu else cpu.ENVIRONMENT))  # before Triton and vLLM are imported
    from fp4_moe_plugin.bench.shapes import parse_shape
    from fp4_moe_plugin.bench.timing import Machine
    from fp4_moe_plugin.loading.options import Options

    device = torch.device("cuda:0" if has_gpu else "cpu")
    chosen = {name: parse_shape(name, weights) for name in shapes or (_GPU_SHAPES if has_gpu else _CPU_SHAPES)}
    tokens = _token_counts(tokens or (_GPU_TOKENS if has_gpu else _CPU_TOKENS))
    activations = activations or (_GPU_ACTIVATIONS if has_gpu else _CPU_ACTIVATIONS)
    formats = [Options(name, **options).activations for name in dict.fromkeys(activations)]
    if wire and "auto" in formats:
        raise InputError("--wire times one format at a time. Name it, instead of auto.")
    check_plot_path(plot)
    ggml = _load_llama_cpp(llama_cpp, has_gpu, wire) if LLAMA_CPP in peers else None
    groups = backend_groups(peers, formats, has_gpu)
    if not wire:
        for name, shape in chosen.items():
            require_room(name, shape.weight_bytes, len(groups[0]), device)
    title = _title(device, ggml)
    timings: list[Timing] = []
    failures: list[str] = []

    with results_stream() as results:

        def collect(measured: Iterable[Timing], label: str) -> None:
            try:
                for timing in measured:
                    timings.append(timing)
                    if as_json:
                        print(json.dumps(asdict(timing)), file=results, flush=True)
            except BrokenPipeError:  # no one reads the results any more
                raise
            except Exception as error:
                traceback.print_exc()
                note(f"failed: {label}: {type(error).__name__}: {error}".splitlines()[0])
                failures.append(label)

        heading = sys.stderr if as_json else results
        print(title, file=heading)
        if not has_gpu:
            print("No GPU: this times the CPU path, where vLLM has no FP4 backend to compare with.", file=heading)
        print(file=heading)
        machine = Machine.measure(device)
        for name, shape in chosen.items():
            if wire:
                from fp4_moe_plugin.bench.wire import time_wire

                collect(time_wire(name, shape, formats, tokens, machine, device), name)
            else:
                from fp4_moe_plugin.bench.layers import time_layers

                for group in groups:
                    label = f"{name} on {', '.join(group)}"
                    collect(time_layers(name, shape, group, tokens, skewed, machine, device, ggml, options), label)
            if not as_json:
                print(*shape_tables([timing for timing in timings if timing.shape == name]), sep="\n", file=results)
        if not as_json:
            results.writelines(f"{line}\n" for line in mean_lines(timings))
    if plot and timings:
        plot_timings(timings, title, plot)
    if failures:
        sys.exit(f"fp4-moe: figures are missing for {'; '.join(failures)}.")


def tune_tiles(
    path: Path,
    *,
    shapes: Sequence[str],
    weights: str | None,
    activations: Sequence[str],
    tokens: Sequence[int],
    skewed: bool,
    gemm: str,
) -> None:
    from fp4_moe_plugin.bench.shapes import parse_shape
    from fp4_moe_plugin.bench.tune import tune_layers
    from fp4_moe_plugin.loading.options import Options

    if not shapes or not activations or "auto" in activations:
        raise InputError(
            "--tune needs the layer that you serve: its --shape on one rank, and --activations by name. "
            "fp4-moe check MODEL shows both."
        )
    chosen = {name: parse_shape(name, weights) for name in shapes}
    options = [Options(name, gemm=gemm) for name in dict.fromkeys(activations)]
    tokens = _token_counts(tokens or _TUNED_TOKENS)
    if not uses_gpu():
        raise InputError("--tune times the GPU kernels, and there is no GPU here. The cpu backend has no tiles.")
    device = torch.device("cuda:0")
    for name, shape in chosen.items():
        require_room(name, shape.weight_bytes, 1, device)
    for line in tune_layers(path, chosen, options, tokens, skewed, device):
        print(line, flush=True)
    print(f"Serve with --additional-config {shlex.quote(json.dumps({'fp4_moe': {'tiles': str(path.absolute())}}))}")


def _token_counts(tokens: Sequence[int]) -> list[int]:
    if not 0 < min(tokens) <= max(tokens) <= _MOST_TOKENS:
        raise InputError(f"--tokens takes numbers from 1 to {_MOST_TOKENS}.")
    return sorted(set(tokens))


def backend_groups(peers: Sequence[str], formats: Sequence[str], has_gpu: bool) -> list[list[str]]:
    """The backends of a group are held at once and timed in turns.

    A CPU is shared with other processes, so its speed drifts. A GPU's is steady, and its memory is scarce.
    """
    ours = [f"fp4_moe-{name}" for name in formats]
    if has_gpu:
        return [[backend] for backend in dict.fromkeys(["auto", *peers, *ours])]
    return [list(dict.fromkeys([*peers, *ours]))]


def _load_llama_cpp(folder: Path | None, has_gpu: bool, wire: bool) -> Ggml:
    if wire:
        raise InputError("llama.cpp has nothing that --wire times. Drop one of the two.")
    if has_gpu:
        raise InputError("llama.cpp is timed on the CPU only. Set FP4_MOE_CPU=1 to pass over the GPU.")
    if folder is None:
        raise InputError("--peers llama.cpp needs --llama-cpp FOLDER. docs/benchmarking.md says how to build it.")
    return Ggml(folder)


def _title(device: torch.device, ggml: Ggml | None) -> str:
    parts = [torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"]
    parts += [f"{name} {version(name)}" for name in ("torch", "triton", "vllm")]
    if ggml is not None:
        parts.append(ggml.description)
    return ", ".join(parts)
