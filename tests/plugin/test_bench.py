"""`fp4-moe bench`: what it reports, and that it checks. No test here looks at a speed."""

import contextlib
import functools
import io
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from fp4_moe_kernels import Fp4Experts
from fp4_moe_kernels.backends.base import Layer
from fp4_moe_kernels.backends.selfcheck import KernelMismatchError
from fp4_moe_plugin.bench import memory, turns
from fp4_moe_plugin.bench.checks import Check
from fp4_moe_plugin.bench.command import backend_groups
from fp4_moe_plugin.bench.report import Timing, timing_lines
from fp4_moe_plugin.bench.shapes import SHAPES, Shape, parse_shape, routings
from fp4_moe_plugin.bench.timing import Machine
from fp4_moe_plugin.bench.weights import bench_weights
from fp4_moe_plugin.cli import main
from fp4_moe_plugin.errors import InputError
from support.engine import bench_with_a_wrong_layer

CPU = torch.device("cpu")
SMALL = Shape(64, 32, 4, 2)


def bench(*flags):
    script = Path(__file__).parents[2] / "scripts" / "benchmark.py"
    environment = os.environ | {"FP4_MOE_CPU": "1", "OMP_NUM_THREADS": "1"}
    return subprocess.run([sys.executable, script, *flags], capture_output=True, text=True, env=environment, check=True)


def test_json_and_a_picture_from_the_cpu_path(tmp_path):
    flags = "--shape 64,32,4,2 96,64,4,1 --weights mxfp4 --tokens 3 1 --activations fp8 --routing skewed --json"
    run = bench(*flags.split(), "--plot", tmp_path / "times.png")
    rows = [json.loads(line) for line in run.stdout.splitlines()]
    assert [(row["shape"], row["backend"], row["tokens"]) for row in rows] == [
        (shape, "fp4_moe-fp8", tokens) for shape in ("64,32,4,2", "96,64,4,1") for tokens in (1, 3)
    ]
    assert all(list(row) == ["shape", "backend", "tokens", "us", "floor_us"] for row in rows)
    assert "No GPU: this times the CPU path" in run.stderr
    assert (tmp_path / "times.png").read_bytes().startswith(b"\x89PNG")


def test_quantize_and_pack():
    table = bench("--wire", "--shape", "64,32,4,2", "--tokens", "4", "--activations", "nvfp4").stdout
    assert "quantize-nvfp4, us" in table and "pack-nvfp4, us" in table


@pytest.mark.xdist_group("engine")
def test_a_wrong_result_is_not_timed(engine):
    assert engine(bench_with_a_wrong_layer, 1.0) == 1
    assert "off by 50%" in engine(bench_with_a_wrong_layer, 1.5)


def test_the_table_gives_ratios():
    times = {"auto": (40, 80), "fp4_moe-fp8": (10, 80)}
    timings = [
        Timing("[s]", name, tokens, us, 5)
        for name, line in times.items()
        for tokens, us in zip((1, 8), line, strict=True)
    ]
    lines = [" ".join(line.split()) for line in timing_lines(timings)]
    assert lines[0] == "[s], tokens 1 8"
    assert lines[-4:] == [
        "time over floor 2.00 16.00",
        "speed over auto 4.00x 1.00x",
        "",
        "fp4_moe-fp8 over auto: geometric mean 2.00x, worst 1.00x",
    ]


def test_the_table_of_a_run_that_stopped_early_compares_the_cells_that_both_sides_have():
    cells = [("llama.cpp", 1, 30), ("llama.cpp", 8, 80), ("marlin", 8, 1), ("fp4_moe-bf16", 1, 10)]
    lines = [" ".join(line.split()) for line in timing_lines([Timing("s", *cell, 5) for cell in cells])]
    assert lines.count("floor, us 5.0 5.0") == 1
    assert lines[-5:] == [
        "fp4_moe-bf16, us 10.0 -",
        "time over floor 2.00 -",
        "speed over llama.cpp 3.00x -",
        "",
        "fp4_moe-bf16 over llama.cpp: geometric mean 3.00x, worst 3.00x",
    ]


def run_with_a_fault_at_the_second_batch_size():
    """The command with its defaults, for (its exit message, each line of JSON, how many were out at each check)."""
    from fp4_moe_plugin.bench import command, layers

    printed = io.StringIO()
    lines_at_each_check = []

    def check(weights, activation, x, routing):
        lines_at_each_check.append(printed.getvalue().count("\n"))
        if (weights.hidden, len(x)) == (64, 8):
            raise KernelMismatchError("wrong")
        return Check(weights, activation, x, routing)

    with (
        mock.patch.object(command, "results_stream", lambda: contextlib.nullcontext(printed)),
        mock.patch.object(Machine, "measure", return_value=Machine(1, 1)),
        mock.patch.object(layers, "Check", check),
        mock.patch.object(turns, "_ROUNDS", 1),
        mock.patch.object(turns, "_MOST_CALLS", 1),
        pytest.raises(SystemExit) as exit,
    ):
        main(["bench", "--json", "--shape", "64,32,4,2", "32,32,4,1", "--peers", "marlin"])
    return exit.value.code, [json.loads(line) for line in printed.getvalue().splitlines()], lines_at_each_check


@pytest.mark.xdist_group("engine")
def test_results_come_as_they_are_timed_and_a_failure_costs_only_its_own(engine):
    message, rows, lines_at_each_check = engine(run_with_a_fault_at_the_second_batch_size)
    assert "figures are missing for 64,32,4,2" in message and "32,32,4,1" not in message
    assert [(row["shape"], row["tokens"], row["backend"]) for row in rows] == [
        (shape, tokens, backend)
        for shape, sizes in (("64,32,4,2", [1]), ("32,32,4,1", [1, 8, 64, 512]))
        for tokens in sizes
        for backend in ("fp4_moe-bf16", "fp4_moe-nvfp4")
    ]
    assert lines_at_each_check == [0, 2, 2, 4, 6, 8]


def call_as_on_a_gpu():
    """The layer's result from the logits alone, and from the routing that the benchmark checks it against."""
    from fp4_moe_plugin.bench.layers import _call
    from fp4_moe_plugin.bench.standalone import moe_layer

    routing = routings(SMALL, 5, False, CPU)[0]
    x = torch.randn(5, SMALL.hidden, generator=torch.Generator().manual_seed(0)).bfloat16()
    with moe_layer(SMALL, bench_weights(SMALL, CPU), "fp4_moe-bf16", 5) as layer:
        routed = _call(layer, x, routing._replace(logits=None))
        with mock.patch.object(torch.Tensor, "is_cuda", True):
            layer_on_a_gpu = mock.Mock()
            _call(layer_on_a_gpu, x, routing._replace(weights=None, ids=None))
        return layer.from_logits(*layer_on_a_gpu.from_logits.call_args.args).clone(), routed.clone()


@pytest.mark.xdist_group("engine")
def test_on_a_gpu_our_time_includes_vllms_router(engine):
    torch.testing.assert_close(*engine(call_as_on_a_gpu), atol=0.01, rtol=0.01)


def tuner_during_warm_up(capability, has_flashinfer):
    """Whether FlashInfer's own autotuner is tuning while the largest batch runs, and after it."""
    with mock.patch("socket.getaddrinfo", side_effect=OSError("no look-ups in this test")):
        from flashinfer.autotuner import AutoTuner

        from fp4_moe_plugin.bench import standalone

        seen = []
        with (
            mock.patch.object(standalone.current_platform, "has_device_capability", lambda least: capability >= least),
            mock.patch.object(standalone.flashinfer, "has_flashinfer", return_value=has_flashinfer),
        ):
            standalone.warm_up(lambda: seen.append(AutoTuner.get().is_tuning_mode), 4096)
        return [*seen, AutoTuner.get().is_tuning_mode]


@pytest.mark.xdist_group("engine")
def test_flashinfer_tunes_where_a_server_would(engine):
    assert engine(tuner_during_warm_up, 90, True) == [True, False]
    assert engine(tuner_during_warm_up, 89, True) == [False, False]
    assert engine(tuner_during_warm_up, 100, False) == [False, False]


def calls_to_a_vllm_backend():
    """Our layer stands in for vLLM's, which need a GPU. The batch sizes of its calls, in order."""
    from fp4_moe_plugin.bench import layers

    calls = []
    call = layers._call
    build = layers.moe_layer
    warm_up = mock.Mock(side_effect=lambda largest_batch, _: [largest_batch(), calls.append("tuned")])
    with (
        mock.patch.object(layers, "moe_layer", lambda shape, w, _, *rest: build(shape, w, "fp4_moe-bf16", *rest)),
        mock.patch.object(layers, "_call", lambda layer, x, case: calls.append(len(x)) or call(layer, x, case)),
        mock.patch.object(layers, "warm_up", warm_up),
        mock.patch.object(turns, "_MOST_CALLS", 1),
    ):
        list(layers.time_layers("", SMALL, ["auto"], [1, 9], False, Machine(1, 1), CPU))
    return [key for key, _ in itertools.groupby(calls)]


@pytest.mark.xdist_group("engine")
def test_a_vllm_backend_is_tuned_on_the_largest_batch_before_any_is_timed(engine):
    assert engine(calls_to_a_vllm_backend) == [9, "tuned", 1, 9]


class SlightlyWrong(Layer):
    """Neither the reference nor Triton's, and within what the check of the whole layer allows."""

    input_scale = None

    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.num_experts = layer.num_experts

    def forward(self, *arguments):
        return self.layer(*arguments) * 1.03

    def halves(self, *arguments):
        halves = self.layer.halves(*arguments)
        return halves._replace(output=halves.output * 1.03)


def test_any_layer_but_the_reference_is_checked_half_by_half():
    weights = bench_weights(SMALL, CPU)
    x = torch.randn(3, SMALL.hidden, generator=torch.Generator().manual_seed(0)).bfloat16()
    experts = Fp4Experts(weights, backend="torch")
    experts.layer = SlightlyWrong(experts.layer)
    with pytest.raises(KernelMismatchError, match="second half"):
        Check(weights, SMALL.function, x, routings(SMALL, 3, False, CPU)[0]).halves("ours", experts)


def test_backends_take_turns_and_go_on_through_their_copies(monkeypatch):
    monkeypatch.setattr(turns, "_MOST_CALLS", 2)
    monkeypatch.setattr(turns, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(turns, "_TURN_SECONDS", float("inf"))
    calls = []
    steps = {name: [functools.partial(calls.append, f"{name}{copy}") for copy in range(3)] for name in "ab"}
    assert list(turns.microseconds_in_turns(steps, CPU)) == ["a", "b"]
    assert " ".join(calls) == "a0 a1 b0 b1 a2 a0 b2 b0 a1 a2 b1 b2"
    assert backend_groups(["llama.cpp"], ["bf16"], has_gpu=False) == [["llama.cpp", "fp4_moe-bf16"]]
    assert backend_groups(["auto", "marlin"], ["fp8"], has_gpu=True) == [["auto"], ["marlin"], ["fp4_moe-fp8"]]


def test_small_layers_are_copied_until_they_exceed_the_caches(tmp_path, monkeypatch):
    for core, sharers in enumerate(["0-1", "0-1", "2", "3"]):
        cache = tmp_path / f"cpu{core}/cache/index3"
        cache.mkdir(parents=True)
        (cache / "size").write_text("32768K\n")
        (cache / "shared_cpu_list").write_text(sharers)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    assert memory.cache_bytes(tmp_path) == 2**26
    monkeypatch.setattr(memory, "cache_bytes", lambda: 2**26)
    shapes = [SHAPES["granite-1b"], SHAPES["qwen3-30b"], SMALL]
    assert [memory.cold_copies(shape.weight_bytes, CPU) for shape in shapes] == [10, 1, None]


def test_a_layer_that_cannot_fit_is_refused():
    with pytest.raises(InputError, match=r"Timing huge takes at least \d+ GiB.*fewer experts"):
        memory.require_room("huge", parse_shape("65536,65536,1024,32", None).weight_bytes, 1, CPU)


def test_the_floor_is_memory_for_few_tokens_and_arithmetic_for_many():
    shape, machine = SHAPES["qwen3-30b"], Machine(3e6, 798e6)
    assert [round(machine.floor_us(shape, routings(shape, tokens, False, CPU))) for tokens in (1, 4096)] == [7, 388]


def test_skewed_routing_favours_a_few_experts():
    even, skewed = (routings(SHAPES["qwen3-30b"], 1024, flag, CPU)[0] for flag in (False, True))
    assert skewed.ids.flatten().bincount().max() > 3 * even.ids.flatten().bincount().max()
    assert torch.equal(skewed.logits.topk(8).indices.sort().values, skewed.ids.long().sort().values)


@pytest.mark.parametrize("text", ["qwen", "64,32,4", "64,32,4,0", "60,32,4,2", "64,32,4,5", "64,32,2000,2"])
def test_bad_shapes_are_explained(text):
    with pytest.raises(InputError, match=text):
        parse_shape(text, None)
