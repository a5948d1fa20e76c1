"""The PyTorch layer against the naive one."""

import functools
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from fp4_moe_kernels import SWIGLU, SWIGLU_OAI, Activation, Fp4Experts
from fp4_moe_kernels.backends import reference
from support import oracle
from support.cases import ACTIVATIONS, make_batch, make_weights

Reference = functools.partial(Fp4Experts, backend="torch")


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_format(format, activations, dtype):
    weights = make_weights(format, 6, 160, 96, bias=dtype)
    batch = make_batch(weights, 9, 3, dtype)
    got = Reference(weights, activations, activation=SWIGLU_OAI)(*batch)
    assert got.dtype == dtype
    oracle.assert_rows_close(got, oracle.moe(weights, activations, *batch, SWIGLU_OAI), torch.finfo(dtype).eps / 2)


@given(
    blocks=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    tokens=st.integers(0, 12),
    activations=st.sampled_from(ACTIVATIONS),
    gated=st.booleans(),
    seed=st.integers(0, 999),
)
def test_any_size_and_routing(blocks, tokens, activations, gated, seed):
    weights = make_weights("nvfp4", 5, 16 * blocks[0], 16 * blocks[1], seed=seed, gated=gated)
    x, gates, _ = make_batch(weights, tokens, seed=seed)
    ids = torch.randint(-2, 7, gates.shape, generator=torch.Generator().manual_seed(seed))
    gates = gates.where((ids >= 0) & (ids < 5), torch.nan)
    activation = SWIGLU if gated else Activation("relu2", gated=False)
    got = Reference(weights, activations, activation=activation)(x, gates, ids)
    oracle.assert_rows_close(got, oracle.moe(weights, activations, x, gates, ids, activation))


def test_activations_follow_their_formulas():
    g = torch.linspace(-30, 30, 61)
    u = torch.linspace(25, -25, 61)
    for activation, want in {
        SWIGLU: functional.silu(g) * u,
        Activation(limit=10.0): functional.silu(g.clamp(max=10)) * u.clamp(-10, 10),
        SWIGLU_OAI: g.clamp(max=7) * torch.sigmoid(1.702 * g.clamp(max=7)) * (u.clamp(-7, 7) + 1),
        Activation("silu_step", limit=3.0): functional.silu(g).clamp(max=3) * u.clamp(-3, 3),
        Activation("gelu"): g * (1 + torch.erf(g / 2**0.5)) / 2 * u,
        Activation("relu2"): g * g * (g > 0) * u,
        Activation("situ", gate_cap=4.0, up_cap=9.0): 4 * (g / 4).tanh() * g.sigmoid() * 9 * (u / 9).tanh(),
    }.items():
        torch.testing.assert_close(activation(g, u), want, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("ratio", [0.1, 1.25, 10])
def test_gate_and_up_keep_their_own_global_scales(ratio):
    weights = make_weights()
    weights = replace(weights, up=replace(weights.up, global_scales=weights.gate.global_scales * ratio))
    batch = make_batch(weights, 4)
    oracle.assert_rows_close(Reference(weights)(*batch), oracle.moe(weights, "bf16", *batch))


@pytest.mark.parametrize("activations", ["nvfp4", "mxfp4", "fp8"])
def test_small_and_large_rows_lose_the_same_share(activations):
    weights = make_weights(gated=False)
    x, gates, ids = make_batch(weights, 8)
    relu2 = Activation("relu2", gated=False)
    errors = []
    for size in (1e-4, 1, 1e4):
        batch = x * size, gates, ids
        got = Reference(weights, activations, activation=relu2)(*batch)
        errors.append(oracle.row_errors(got, oracle.moe(weights, "bf16", *batch, relu2)).mean())
    assert max(errors) < 1.25 * min(errors)


def test_only_routed_experts_are_decoded(monkeypatch):
    weights = make_weights(experts=8)
    experts = Reference(weights)
    decoded = []
    decode = reference.Linear.decode
    monkeypatch.setattr(reference.Linear, "decode", lambda self, e: decoded.append(e) or decode(self, e))
    experts(*make_batch(weights, 2)[:2], torch.tensor([[5, 2], [-1, 5]]))
    assert decoded == [2, 5] * 3


def test_a_batch_in_chunks_gives_the_same_bytes(monkeypatch):
    weights = make_weights()
    experts = Reference(weights, "nvfp4", batch_invariant=True)
    batch = make_batch(weights, 258)
    whole = experts(*batch)
    monkeypatch.setattr(reference, "_CHUNK_VALUES", 1)
    assert torch.equal(experts(*batch), whole)
