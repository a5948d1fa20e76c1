"""The three ways of rounding weights."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4_moe_kernels import quantize
from fp4_moe_kernels.formats.codes import E2M1
from fp4_moe_kernels.formats.rows import element_multipliers
from fp4_moe_kernels.formats.spec import get_format
from fp4_moe_plugin.rounding import gptq as gptq_module
from fp4_moe_plugin.rounding import search as rounding
from fp4_moe_plugin.rounding.gptq import Metric, gptq
from fp4_moe_plugin.rounding.search import ROUNDING_FORMATS, round_group, round_to_fp8
from support.cases import assert_same_bytes

FORMATS = pytest.mark.parametrize("name", list(ROUNDING_FORMATS))


def random_matrix(rows=64, columns=256, seed=0):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed)).bfloat16()


def squared_error(q, matrix):
    return (q.dequantize().double() - matrix.double()).square()


@FORMATS
def test_nearest_rounding_is_the_quantizer_in_any_chunks(name, monkeypatch):
    monkeypatch.setattr(rounding, "_CPU_CHUNK", 1000)
    matrix = random_matrix()
    (q,) = round_group([matrix.T.contiguous().T], ROUNDING_FORMATS[name], searches=False)
    options = {"global_scale": 2688 / matrix.abs().max().item()} if name == "nvfp4" else {"scale_rule": "even"}
    assert_same_bytes(q, quantize(matrix, name, **options))


@FORMATS
def test_the_search_finds_what_trying_every_scale_does(name):
    format, matrix = ROUNDING_FORMATS[name], random_matrix()
    (q,) = round_group([matrix], format, searches=True)
    every = torch.arange(1, 127, dtype=torch.uint8) + (0 if name == "nvfp4" else 64)
    multipliers = element_multipliers(every, format, q.global_scale)[:, None, None]
    blocks = matrix.float().view(-1, format.block)
    best = (E2M1.round(blocks * multipliers) / multipliers - blocks).square().sum(2).amin(0).sum()
    assert squared_error(q, matrix).sum() < 1.002 * best
    assert (
        best < (0.76 if name == "nvfp4" else 1) * squared_error(round_group([matrix], format, False)[0], matrix).sum()
    )


def test_the_search_favours_inputs_that_the_gate_leans_on():
    gate, up = random_matrix(512), random_matrix(512, seed=1)
    up[:, 5::64] /= 2
    energy = torch.ones(256).index_fill_(0, torch.arange(5, 256, 64), 50)
    paired, _ = round_group([gate, up], ROUNDING_FORMATS["nvfp4"], searches=True)
    (alone,) = round_group([gate], ROUNDING_FORMATS["nvfp4"], searches=True)
    assert (squared_error(paired, gate) * energy).sum() < 0.8 * (squared_error(alone, gate) * energy).sum()
    assert squared_error(paired, gate).sum() < 1.04 * squared_error(alone, gate).sum()


@FORMATS
@given(exponent=st.integers(-133, 120), spread=st.integers(0, 100), searches=st.booleans(), seed=st.integers(0, 99))
def test_no_matrix_gets_a_nan_scale(name, exponent, spread, searches, seed):
    matrix = random_matrix(8, 64, seed) * 2.0**exponent
    matrix[1], matrix[2, :32] = 0, matrix[2, :32] * 2.0**-spread
    for q in round_group([matrix, matrix * 0], ROUNDING_FORMATS[name], searches):
        assert q.dequantize().isfinite().all() and not q.dequantize()[1].any()
        assert q.global_scale is None or 2.0**-126 <= 1 / q.global_scale <= 2.0**126
    if exponent > -90:
        q, _ = round_group([matrix, matrix * 0], ROUNDING_FORMATS[name], searches)
        assert squared_error(q, matrix).sum() < 0.03 * matrix.double().square().sum()


GRIDS = ROUNDING_FORMATS | {"fp8": get_format("fp8")}


def moment(width, seed):
    """Of vectors that lie mostly in 16 directions."""
    factor = random_matrix(16, width, seed).float()
    return factor.T @ factor / 16 + 0.1 * torch.eye(width)


def solve(matrix, name, hessian=None, metric=None):
    outputs, inputs = matrix.shape
    hessian = torch.eye(inputs) if hessian is None else hessian
    metric = torch.eye(outputs) if metric is None else metric
    return gptq(matrix[None], hessian[None], GRIDS[name], Metric.of(metric[None]))[0]


def without_data(matrix, name):
    return round_to_fp8(matrix) if name == "fp8" else round_group([matrix], GRIDS[name], searches=True)[0]


def row_losses(q, matrix, hessian):
    error = q.dequantize() - matrix
    return (error @ hessian * error).sum(1)


@pytest.mark.parametrize("name", GRIDS)
def test_gptq_beats_the_search_on_correlated_inputs_and_matches_it_without(name):
    matrix = random_matrix(32, 288)  # two panels and a part
    hessian = moment(288, seed=1)
    searched = without_data(matrix, name)
    ours = row_losses(solve(matrix, name, hessian), matrix, hessian)
    assert ours.sum() < 0.25 * row_losses(searched, matrix, hessian).sum()
    assert squared_error(solve(matrix, name), matrix).sum() < 1.005 * squared_error(searched, matrix).sum()


@pytest.mark.parametrize("name", GRIDS)
def test_later_rows_make_up_for_earlier_ones_where_the_outputs_matter(name):
    matrix = random_matrix(256, 64) * torch.linspace(0.5, 2, 256)[:, None]
    metric = moment(256, seed=2)

    def loss(q):
        error = q.dequantize() - matrix
        return (metric @ error * error).sum()

    assert loss(solve(matrix, name, metric=metric)) < 0.5 * loss(solve(matrix, name))


@pytest.mark.parametrize("name", GRIDS)
def test_gptqs_revisions_lower_its_loss_with_new_scales(name, monkeypatch):
    matrix = random_matrix(16, 256)
    inputs = random_matrix(192, 256, seed=1).float()
    hessian = inputs.T @ inputs / 192 + 0.5 * torch.eye(256)
    revised = solve(matrix, name, hessian)
    monkeypatch.setattr(gptq_module, "_REVISIONS", 0)
    unrevised = solve(matrix, name, hessian)
    after, before = (row_losses(q, matrix, hessian) for q in (revised, unrevised))
    assert (after <= 1.0001 * before).all()
    assert after.sum() < 0.99 * before.sum()
    assert name != "nvfp4" or not torch.equal(revised.scales, unrevised.scales)


@pytest.mark.parametrize("name", GRIDS)
@given(exponent=st.integers(-40, 12), spread=st.integers(0, 100), seed=st.integers(0, 99))
def test_gptq_rounds_each_matrix_of_a_batch_as_it_would_alone(name, exponent, spread, seed):
    matrices = torch.stack([random_matrix(48, 96, seed) * 2.0**exponent, random_matrix(48, 96) * 0])
    matrices[0, 1] = 0
    matrices[0, 2, :32] *= 2.0**-spread
    hessians = torch.stack([moment(96, seed), moment(96, seed + 1)])
    first, second = gptq(matrices, hessians, GRIDS[name], Metric.of(torch.eye(48)[None]))
    assert not second.dequantize().any() and not first.dequantize()[1].any()
    alone = solve(matrices[0], name, hessians[0])
    assert 0.9 < squared_error(first, matrices[0]).sum() / squared_error(alone, matrices[0]).sum() < 1.1
    assert squared_error(first, matrices[0]).sum() < 0.03 * matrices[0].double().square().sum()
