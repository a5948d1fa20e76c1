"""The parts of the `cpu` backend: its quantizer, its number types, its forms, its cache and its threads."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from llvmlite import binding

import fp4_moe_kernels
from fp4_moe_kernels.backends.cpu.dots import FORMS, active_form
from fp4_moe_kernels.backends.cpu.floats import FP32, TYPE_NUMBERS, load_typed, store_typed
from fp4_moe_kernels.backends.cpu.quantize import Quantizer, quantize_row
from fp4_moe_kernels.backends.cpu.team import Governor
from fp4_moe_kernels.formats.codes import unpack_nibbles
from fp4_moe_kernels.formats.rows import quantize_torch
from fp4_moe_kernels.formats.spec import SCALE_RULES, get_format

RULES = [f"{name}:{rule}" for name, rules in SCALE_RULES.items() for rule in rules]
TESTS = Path(__file__).parents[1]
X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")


@numba.njit
def quantize_rows(quantizer, global_scale, rows, block_scales, row_scales):
    for index in range(len(rows)):
        row_scales[index] = quantize_row(quantizer, global_scale, rows[index], block_scales[index])


@numba.njit
def convert(source, source_type, target, target_type, count):
    for index in range(0, count, 16):
        store_typed(target, index, load_typed(source, index, source_type), target_type)


def assert_same_numbers(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def assert_quantized_like_the_reference(x, name, global_scale=37.3):
    format = get_format(name)
    global_scale = torch.tensor(global_scale)
    want = quantize_torch(x, format, global_scale if format.row_scale == "static" else None)
    elements = x.float().clone()
    width = x.shape[1]
    scales = torch.empty(len(x), width // 16)
    row_scales = torch.empty(len(x))
    quantize_rows(Quantizer.of(format), np.float32(global_scale), elements.numpy(), scales.numpy(), row_scales.numpy())

    codes = unpack_nibbles(want.data) if format.element.bits == 4 else want.data
    assert_same_numbers(elements, format.element.decode(codes)[:, :width])
    want_scales = format.decode_scales(want.scales).repeat_interleave(format.block // 16, dim=1)
    assert_same_numbers(scales, want_scales[:, : width // 16])
    if format.row_scale == "dynamic":
        assert_same_numbers(row_scales, want.row_scales.float())
    else:
        assert (row_scales == (global_scale.reciprocal() if format.row_scale else 1)).all()


def every_pattern(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_quantizer_is_bit_equal_on_every_pattern(name, dtype):
    """Among its neighbours, where ties are common, and among values of any size."""
    patterns = every_pattern(dtype)
    shuffled = patterns[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    for rows in (patterns.view(-1, 64), patterns.view(-1, 16, 32).mT.reshape(-1, 128), shuffled.view(-1, 32)):
        assert_quantized_like_the_reference(rows, name)


@given(
    name=st.sampled_from(RULES),
    blocks=st.integers(1, 9),
    exponent=st.integers(-140, 120),
    global_exponent=st.integers(-100, 100),
    seed=st.integers(0, 999),
)
def test_the_quantizer_is_bit_equal_on_rows_of_any_size(name, blocks, exponent, global_exponent, seed):
    x = torch.randn(64, 16 * blocks, generator=torch.Generator().manual_seed(seed)) ** 3 * 2.0**exponent
    x[0] = 0
    x[1, :16] = 0
    assert_quantized_like_the_reference(x, name, 1.7 * 2.0**global_exponent)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_types_are_read_and_rounded_as_by_pytorch(dtype):
    patterns = every_pattern(dtype)
    widened = torch.empty(2**16)
    convert(patterns.data_ptr(), TYPE_NUMBERS[dtype], widened.data_ptr(), FP32, 2**16)
    assert_same_numbers(widened, patterns.float())

    ties = widened / 2 + widened.roll(1) / 2
    any_bits = torch.randint(-(2**31), 2**31, (2**16,), generator=torch.Generator().manual_seed(0)).int()
    limits = torch.tensor([65519.99, 65520, -65520, 3.4e38] * 4)
    x = torch.cat([widened, ties, ties.nextafter(widened), any_bits.view(torch.float32), limits])
    narrowed = torch.empty(len(x), dtype=dtype)
    convert(x.data_ptr(), FP32, narrowed.data_ptr(), TYPE_NUMBERS[dtype], len(x))
    assert_same_numbers(narrowed, x.to(dtype))


def run_python(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def compiling_for(form, cache):
    """Numba's settings for a processor that has little more than the form needs."""
    extras = ("fma", "avx512vl") if "avx512f" in form.needs else ("fma",) if form.needs else ()
    features = ",".join(f"+{feature}" for feature in form.needs + extras)
    return {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(cache)}


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)
def test_each_other_form_that_this_processor_can_run(form, tmp_path):
    if form == active_form():
        pytest.skip("the other tests run this form")
    if not all(binding.get_host_cpu_features().get(feature) for feature in form.needs):
        pytest.skip(f"needs {', '.join(form.needs)}")
    tests = [
        str(TESTS / "kernels" / "test_cpu_layer.py"),
        f"{__file__}::test_the_quantizer_is_bit_equal_on_every_pattern",
    ]
    program = (
        "import sys, pytest; from fp4_moe_kernels.backends.cpu.dots import active_form; "
        f"print('form:', active_form().name); sys.exit(pytest.main(['-q', '-p', 'no:cacheprovider', *{tests}]))"
    )
    assert f"form: {form.name}\n" in run_python("-c", program, TRITON_INTERPRET="1", **compiling_for(form, tmp_path))


@X86
@pytest.mark.parametrize(("name", "register"), [("avx512-vnni", "zmm"), ("avx-vnni", "ymm")])
def test_the_vnni_forms_compile_to_their_instruction_and_are_right_on_its_definition(name, register, tmp_path):
    """For processors that cannot run them."""
    form = next(form for form in FORMS if form.name == name)
    script = str(TESTS / "support" / "cpu_forms.py")
    assembly = run_python(script, "assemble", **compiling_for(form, tmp_path))
    assert sum("vpdpbusd" in line and register in line for line in assembly.splitlines()) >= 4
    assert run_python(script, "imitate", name) == "exact\n"


def test_compiled_code_is_kept_until_any_of_its_sources_changes(tmp_path):
    shutil.copytree(Path(fp4_moe_kernels.__file__).parent, tmp_path / "fp4_moe_kernels")
    program = (
        "from fp4_moe_kernels.backends.cpu import arguments; "
        "arguments.Converted((1, 2.0)); print(len(arguments._convert.stats.cache_hits))"
    )

    def cache_hits():
        return int(run_python("-P", "-c", program, PYTHONPATH=str(tmp_path), NUMBA_CACHE_DIR=str(tmp_path / "cache")))

    assert [cache_hits(), cache_hits()] == [0, 1]
    with (tmp_path / "fp4_moe_kernels" / "formats" / "window.py").open("a") as file:
        file.write("\n")
    assert cache_hits() == 0


class Machine:
    """A clock, and a kernel of one millisecond that stalls when it takes more threads than there are free cores."""

    def __init__(self, free_cores):
        self.now = 0.0
        self.free_cores = free_cores
        self.teams = []

    def kernel(self, threads):
        self.teams.append(threads)
        self.now += 0.0011 if threads <= self.free_cores else 0.016
        return 0.001


def test_the_team_shrinks_while_its_cores_are_taken_and_then_grows_back(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    machine = Machine(free_cores=8)
    governor = Governor(lambda: machine.now)

    def teams_of(calls):
        machine.teams.clear()
        for _ in range(calls):
            governor.run(machine.kernel)
        return machine.teams

    assert set(teams_of(2000)) == {8}
    machine.free_cores = 3
    assert teams_of(2000).count(2) > 1950
    machine.free_cores = 8
    assert teams_of(1000)[-400:] == [8] * 400
