"""The three ways of rounding weights."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4_moe_kernels import Quantized, quantize
from fp4_moe_kernels.formats.codes import E2M1
from fp4_moe_kernels.formats.rows import element_multipliers
from fp4_moe_plugin.convert import calibration
from fp4_moe_plugin.rounding import gptq as gptq_module
from fp4_moe_plugin.rounding import search as rounding
from fp4_moe_plugin.rounding.gptq import gptq
from fp4_moe_plugin.rounding.search import ROUNDING_FORMATS, round_group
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


@FORMATS
@pytest.mark.parametrize("tokens", [4096, 3, 0])
def test_gptq_beats_the_search_on_correlated_inputs_and_matches_it_without(name, tokens):
    format, matrix, generator = ROUNDING_FORMATS[name], random_matrix(32, 128), torch.Generator().manual_seed(1)
    mixing = torch.randn(16, 128, generator=generator)
    seen, unseen = torch.randn(2, 4096, 16, generator=generator) @ mixing + 0.3 * torch.randn(
        2, 4096, 128, generator=generator
    )
    hessian = calibration._hessian(seen[:tokens], torch.ones(tokens), torch.eye(128))
    (searched,) = round_group([matrix], format, searches=True)
    outer = searched.global_scale
    codes, scales = gptq(matrix[None], hessian[None], format, None if outer is None else outer[None])
    unseen = unseen if tokens > 1000 else torch.eye(128)  # with nothing learnt, the weights themselves
    errors = [
        (unseen @ (q.dequantize() - matrix).T).square().sum()
        for q in (Quantized(format, codes[0], scales[0], None, outer), searched)
    ]
    assert errors[0] < (0.6 if tokens > 1000 else 1.005) * errors[1]


@FORMATS
def test_gptqs_revisions_lower_its_loss(name, monkeypatch):
    format, matrix = ROUNDING_FORMATS[name], random_matrix(64, 128)
    inputs = random_matrix(96, 128, seed=1).float()
    hessian = inputs.T @ inputs / 96 + 0.5 * torch.eye(128)
    outer = round_group([matrix], format, searches=True)[0].global_scale

    def row_losses():
        codes, scales = gptq(matrix[None], hessian[None], format, None if outer is None else outer[None])
        error = Quantized(format, codes[0], scales[0], None, outer).dequantize() - matrix
        return (error @ hessian * error).sum(1)

    revised = row_losses()
    monkeypatch.setattr(gptq_module, "_REVISIONS", 0)
    unrevised = row_losses()
    assert (revised <= 1.0001 * unrevised).all()
    assert revised.sum() < 0.99 * unrevised.sum()
