"""`fp4-moe bench`: what it reports, and that it checks. No test here looks at a speed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fp4_moe_plugin.bench.report import Timing, timing_lines
from fp4_moe_plugin.bench.shapes import SHAPES, parse_shape, routings
from fp4_moe_plugin.bench.timing import Machine
from fp4_moe_plugin.errors import InputError
from support.engine import bench_with_a_wrong_layer

CPU = torch.device("cpu")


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
