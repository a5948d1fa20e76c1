"""llama.cpp as the benchmark's peer. The tests of its kernels need a build, in the folder that GGML_LIB names."""

import ctypes
import json
import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from fp4_moe_kernels import Projection
from fp4_moe_kernels.backends.selfcheck import KernelMismatchError
from fp4_moe_plugin.bench.checks import Check
from fp4_moe_plugin.bench.ggml import Ggml
from fp4_moe_plugin.bench.llama_cpp import LlamaCppLayers, ggml_records
from fp4_moe_plugin.bench.shapes import Shape, routings
from fp4_moe_plugin.bench.weights import bench_weights
from fp4_moe_plugin.errors import InputError

CPU = torch.device("cpu")
needs_a_build = pytest.mark.skipif("GGML_LIB" not in os.environ, reason="needs a build of llama.cpp in GGML_LIB")


@pytest.mark.parametrize(
    ("format", "scales", "codes"),
    [
        ("nvfp4", [1, 2, 3, 4], [0x00, 0x01, 0x02, 0x03, 0x90, 0x00, 0x00, 0x00] + [0] * 23 + [0xF0]),
        ("mxfp4", [1], [0x00, 0x01, 0x02, 0x03] + [0] * 8 + [0x09, 0x00, 0x00, 0xF0]),
    ],
)
def test_a_record_holds_scales_and_then_both_halves_of_each_block(format, scales, codes):
    values = torch.zeros(2 * len(codes), dtype=torch.uint8)
    values[[1, 2, 3, 12, -1]] = torch.tensor([1, 2, 3, 9, 15], dtype=torch.uint8)
    packed = values[::2] | values[1::2] << 4
    projection = Projection(packed.view(1, 1, -1), torch.tensor([[scales]], dtype=torch.uint8), torch.ones(1))
    assert ggml_records(projection, format).tolist() == [scales + codes]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs --llama-cpp FOLDER"),
        (["--llama-cpp", "nowhere"], "nowhere holds no usable build of llama.cpp"),
        (["--wire"], "nothing that --wire times"),
    ],
)
def test_a_missing_build_gets_one_line(cli, flags, message):
    with mock.patch.dict(os.environ, FP4_MOE_CPU="1"):
        os.environ.pop("GGML_LIB", None)
        output, error = cli("bench", "--peers", "llama.cpp", *flags)
    assert message in error and "\n" not in error and not output


def library_with(*instruction_sets):
    library = mock.Mock()
    library.ggml_version.return_value = b"1.0"
    for name in ("avx2", "avx_vnni", "avx512", "avx512_vnni", "amx_int8", "neon", "dotprod", "sve"):
        getattr(library, f"ggml_cpu_has_{name}").return_value = int(name in instruction_sets)
    return library


def test_a_build_must_have_vector_instructions_and_be_recent(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda *_: library)
    library = library_with("neon", "dotprod")
    assert Ggml(Path("build")).description == "ggml 1.0 (neon dotprod)"
    library = library_with()
    with pytest.raises(InputError, match=r"without AVX2 or NEON.*GGML_NATIVE=ON"):
        Ggml(Path("build"))
    del library.ggml_swiglu_oai
    with pytest.raises(InputError, match=r"has no ggml_swiglu_oai\. Use a newer one"):
        Ggml(Path("build"))


def test_what_it_cannot_run_is_refused_before_ggml_would_abort():
    with pytest.raises(ValueError, match="nvfp4 needs H and I that are multiples of 64"):
        LlamaCppLayers(mock.Mock(), Shape(128, 96, 4, 2), None, 1)
    with pytest.raises(ValueError, match="this build has no nvfp4"):
        LlamaCppLayers(mock.Mock(has_format=lambda _: False), Shape(128, 64, 4, 2), None, 1)


@needs_a_build
@pytest.mark.parametrize(
    "shape",
    [
        Shape(128, 64, 8, 3),
        Shape(96, 160, 4, 2, "mxfp4"),
        Shape(64, 64, 1, 1, "mxfp4"),
        Shape(64, 128, 4, 1, activation="relu2_no_mul"),
        Shape(128, 64, 4, 2, activation="gelu_tanh"),
    ],
)
def test_its_layer_gives_the_reference_result_and_a_wrong_one_is_not_timed(shape):
    weights = bench_weights(shape, CPU)
    other = replace(weights, down=bench_weights(shape, CPU, seed=1).down)
    with closing(LlamaCppLayers(Ggml(Path(os.environ["GGML_LIB"])), shape, weights, copies=2)) as layers:
        for tokens in (1, 37):
            x = torch.randn(tokens, shape.hidden, generator=torch.Generator().manual_seed(0)).bfloat16()
            cases = routings(shape, tokens, False, CPU)
            steps = layers.checked_steps(Check(weights, shape.function, x, cases[0]), cases)
            assert len(steps) == 2 * len(cases)
            steps[-1]()  # the last copy, on the last routing
            last_output = layers.ggml.read(steps[-1].args[0].output, x.shape)
            Check(weights, shape.function, x, cases[-1]).whole("the last copy", last_output, 0.03)
        with pytest.raises(KernelMismatchError, match=r"llama\.cpp is off by"):
            layers.checked_steps(Check(other, shape.function, x, cases[0]), cases)
        if (shape.weights, shape.experts) == ("mxfp4", 4) and "avx2" in layers.ggml.description:
            assert layers.kernel == "CPU_REPACK"


@needs_a_build
def test_the_command_times_it_and_goes_on_past_a_shape_that_it_cannot_run():
    flags = ["--peers", "llama.cpp", "--shape", "96,64,4,2", "64,64,4,2", "--tokens", "2", "--activations", "bf16"]
    command = [sys.executable, "-m", "fp4_moe_plugin", "bench", "--json", *flags]
    environment = os.environ | {"FP4_MOE_CPU": "1", "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    assert [(row["shape"], row["backend"]) for row in map(json.loads, run.stdout.splitlines())] == [
        ("96,64,4,2", "fp4_moe-bf16"),
        ("64,64,4,2", "llama.cpp"),
        ("64,64,4,2", "fp4_moe-bf16"),
    ]
    assert "llama.cpp is left out for 96,64,4,2: its nvfp4 needs H and I that are multiples of 64.\n" in run.stderr
