"""The steps of a report, the most telling first, and the share of the time by which each must end."""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path

from fp4_moe_plugin.gpu_report.environment import ROOT
from fp4_moe_plugin.gpu_report.host import Host
from fp4_moe_plugin.gpu_report.results import read_host, read_servers, read_tests, read_timings
from fp4_moe_plugin.gpu_report.steps import Stage, Step, StepResult

_PROGRAMS = "fp4_moe_plugin.gpu_report.programs"
_SHAPES = ("qwen3-30b", "gpt-oss-120b", "deepseek-tp8", "mixtral-8x7b")
_TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 16384)
_ACTIVATIONS = ("auto", "bf16")  # what the flag gives, and what adds no error
_REHEARSED_SHAPES = ("256,128,8,2",)
_REHEARSED_TOKENS = (1, 16)
_GIB_FOR_A_PROCESS = 7  # the largest test holds three copies of a layer and a batch of 16,384 tokens
_TEST_PACKAGES = ("triton", "pytest", "hypothesis", "safetensors")
_VLLM_PACKAGES = ("triton", "vllm", "transformers")


def _program(name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", f"{_PROGRAMS}.{name}", *map(str, arguments)]


FIRST_STAGE = Stage([Step(name="machine", title="Machine", command=_program("machine"), read=read_host)], ends_by=0.2)


def later_stages(host: Host, logs: Path, scratch: Path) -> list[Stage]:
    """The stages after `FIRST_STAGE`. Compiling is slowest, so it comes first, on many cores. Timing runs alone."""
    shapes = _SHAPES if host.gpu else _REHEARSED_SHAPES
    tokens = _TOKENS if host.gpu else _REHEARSED_TOKENS
    processes = max(1, min(host.cores, int(host.free_gib // _GIB_FOR_A_PROCESS)))
    warm_ups = _warm_ups(host, shapes, tokens, count=processes // 4 if host.gpu else 1)
    kernels = Step(
        name="kernel-tests",
        title="Kernel tests",
        command=_pytest(
            host, scratch, markers="gpu and not server", keywords="not two_billion", workers=processes - len(warm_ups)
        ),
        read=read_tests,
        description="The compiled kernels against the reference: real models' shapes, wild routing and CUDA graphs.",
        prints_records=False,
        obstacle=_lacking(host, *_TEST_PACKAGES),
    )
    servers = Step(
        name="servers",
        title="Server with and without the flag",
        command=_program("servers", scratch / "model", logs),
        read=read_servers,
        description="`vllm serve` on one random checkpoint, with `--quantization fp4_moe` and without. Neither server "
        "uses `torch.compile`. A ratio above 1 means that the plugin is the faster.",
        obstacle=_lacking(host, *_VLLM_PACKAGES),
    )
    large = Step(
        name="large-tests",
        title="Tests of very large buffers",
        command=_pytest(host, scratch, markers="gpu and not server", keywords="two_billion"),
        read=read_tests,
        description="Offsets past 2^31. These need the GPU's memory to themselves.",
        prints_records=False,
        obstacle=_lacking(host, *_TEST_PACKAGES),
    )
    served = Step(
        name="server-tests",
        title="Server tests",
        command=_pytest(host, scratch, markers="gpu and server"),
        read=read_tests,
        description="Tiny checkpoints through `vllm serve`, against Transformers.",
        prints_records=False,
        obstacle=_lacking(host, *_TEST_PACKAGES, *_VLLM_PACKAGES),
    )
    return [
        Stage([kernels, *warm_ups], ends_by=0.34),
        Stage([_benchmark(host, shapes, tokens)], ends_by=0.58),
        Stage([servers], ends_by=0.9),
        Stage([large], ends_by=0.95),
        Stage([served], ends_by=1.0),
    ]


def _lacking(host: Host, *packages: str) -> str | None:
    """Why a step that needs these packages cannot run, or None if it can."""
    absent = [package for package in dict.fromkeys(packages) if package not in host.versions]
    return f"this Python lacks {', '.join(absent)}; name another in PYTHON" if absent else None


def _pytest(host: Host, scratch: Path, markers: str, keywords: str = "", workers: int = 1) -> list[str]:
    """A pytest command, on only the files with GPU tests: the others are slow to import and need more packages."""
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if _has_gpu_tests(path)]
    command = [sys.executable, "-m", "pytest", *(str(path.relative_to(ROOT)) for path in files)]
    command += ["-m", markers, "-k", keywords, "--verbose", "--continue-on-collection-errors"]
    command += ["-p", f"{_PROGRAMS}.pytest_records", "-p", "no:cacheprovider", f"--basetemp={scratch / 'pytest'}"]
    if workers > 1 and "pytest-xdist" in host.versions:
        command += ["--numprocesses", str(workers), "--dist", "loadgroup"]  # which deals tests out one by one
    return command


def _has_gpu_tests(path: Path) -> bool:
    lines = (line.strip() for line in path.read_text().splitlines())
    return any("pytest.mark.gpu" in line and not line.startswith(("#", '"')) for line in lines)


def _warm_ups(host: Host, shapes: Sequence[str], tokens: Sequence[int], count: int) -> list[Step]:
    count = min(count, len(shapes))
    return [
        Step(
            name=f"warm-up-{index + 1}",
            title=f"Compiling vLLM's kernels for {', '.join(shapes[index::count])}",
            command=_program("warm_up", "--shape", *shapes[index::count], "--tokens", *tokens),
            read=lambda records: StepResult(),
            is_check=False,
            obstacle=_lacking(host, *_VLLM_PACKAGES),
        )
        for index in range(count)
    ]


def _benchmark(host: Host, shapes: Sequence[str], tokens: Sequence[int]) -> Step:
    command = [sys.executable, "-m", "fp4_moe_plugin", "bench", "--json", "--activations", *_ACTIVATIONS]
    command += ["--shape", *shapes, "--tokens", *map(str, tokens)]
    backends = [f"fp4_moe-{activations}" for activations in _ACTIVATIONS]
    if host.gpu:
        backends.append("auto")
    return Step(
        name="bench",
        title="Layer benchmark",
        command=command,
        read=functools.partial(read_timings, shapes=shapes, backends=backends, tokens=tokens),
        description="One MoE layer. `auto` is vLLM's default backend, which needs a GPU. `fp4_moe-auto` is what the "
        "flag gives, and `fp4_moe-bf16` leaves the activations unquantized.",
        obstacle=_lacking(host, *_VLLM_PACKAGES, "typer", "rich"),
    )
