"""What the CPU platform runs around the experts: linear layers, attention, sampling and the runner's bookkeeping."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from fp4_moe_kernels.backends.cpu import dense
from fp4_moe_plugin.modeling.wide_products import WideProducts
from fp4_moe_plugin.serving.cpu.decode_attention import Cache, Settings
from fp4_moe_plugin.serving.cpu.paged_attention import Step, attend
from support import runner_kernels

DTYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])


def assert_rounded_once(got, want, dtype):
    assert got.dtype == dtype
    torch.testing.assert_close(got.double(), want, rtol=0.51 * torch.finfo(dtype).eps, atol=2e-5)


@pytest.fixture
def no_16_bit_instructions(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [(), (0,), (1,), (2, 3), (33,)])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 16), (7, 48), (130, 256), (5, 24)])
def test_linear(no_16_bit_instructions, monkeypatch, rows, outputs, inputs, dtype):
    monkeypatch.setattr(dense, "_WIDENED_VALUES", 1000)
    torch.manual_seed(0)
    x = torch.randn(*rows, 2 * inputs).to(dtype)[..., ::2]
    weight, bias = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs).to(dtype)
    want = functional.linear(x.double(), weight.double())
    assert_rounded_once(dense.linear(x, weight), want, dtype)
    assert_rounded_once(dense.linear(x, weight, bias), want + bias, dtype)
    assert_rounded_once(dense.linear(x, weight.T.contiguous().T), want, dtype)


def test_linear_leaves_mismatched_shapes_to_pytorchs_error():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        dense.linear(torch.ones(1, 32).bfloat16(), torch.ones(4, 16).bfloat16())


def test_a_models_products_are_done_in_fp32_and_rounded_once(no_16_bit_instructions):
    torch.manual_seed(0)
    a, b, mask = torch.randn(2, 3, 40, 32).bfloat16(), torch.randn(2, 3, 40, 32).bfloat16(), torch.randn(40, 40)

    def products(a, b, mask):
        attention = functional.scaled_dot_product_attention(a, b, b, attn_mask=mask)
        return a @ b.mT, torch.bmm(a[0], b[0].mT), functional.linear(a, b[0, 0]), attention

    with WideProducts(), torch.profiler.profile(record_shapes=True) as profile:
        results = products(a, b, mask.bfloat16())
    for got, want in zip(results, products(a.double(), b.double(), mask.bfloat16().double()), strict=True):
        assert_rounded_once(got, want, torch.bfloat16)
    multiplied = [event for event in profile.events() if event.name in ("aten::mm", "aten::bmm")]
    assert len(multiplied) >= 3
    assert {event.input_dtypes[0] for event in multiplied} == {"float"}


def naive_attention(query, keys, values, sinks, options):
    """One query [heads, size] against [tokens, kv heads, size], of which it is the last."""
    keys, values = (
        t[-options.window :].repeat_interleave(len(query) // t.shape[1], 1).double() for t in (keys, values)
    )
    scores = (keys * query).sum(2) * options.scale
    if options.soft_cap:
        scores = options.soft_cap * (scores / options.soft_cap).tanh()
    total = scores.exp().sum(0) + (0 if sinks is None else sinks.double().exp())
    return ((scores.exp() / total)[..., None] * values).sum(0)


@settings(max_examples=60)
@given(
    requests=st.lists(st.tuples(st.integers(0, 70), st.sampled_from([0, 1, 1, 1, 2, 140])), min_size=1, max_size=4),
    head_size=st.sampled_from([16, 48, 24]),
    group=st.integers(1, 3),
    window=st.sampled_from([0, 1, 5, 32]),
    soft_cap=st.sampled_from([0.0, 2.0]),
    has_sinks=st.booleans(),
    dtype=DTYPES,
)
def test_paged_attention(requests, head_size, group, window, soft_cap, has_sinks, dtype):
    """Each request has some tokens behind it and some new ones. Slots that no query may see hold NaN."""
    torch.manual_seed(len(requests))
    options, heads = Settings(0.3, window, soft_cap), 2 * group
    sinks = torch.randn(heads).to(dtype) if has_sinks else None
    tables = torch.randperm(4 * 14).int().view(4, 14)
    cache = torch.full((4 * 14, 2, 16, 2 * head_size), torch.nan, dtype=dtype)
    starts = torch.tensor([0] + [new for _, new in requests]).cumsum(0).int()
    query = torch.randn(starts[-1], heads + 1, head_size).to(dtype)[:, :heads]
    want = torch.zeros(query.shape, dtype=torch.float64)
    for index, (old, new) in enumerate(requests):
        cached = torch.randn(old + new, 2, 2 * head_size).to(dtype)
        for position in range(max(0, old + 1 - window) if window else 0, old + new):
            cache[tables[index, position // 16], :, position % 16] = cached[position]
        for token in range(new):
            keys, values = cached[: old + token + 1].chunk(2, -1)
            want[starts[index] + token] = naive_attention(query[starts[index] + token], keys, values, sinks, options)

    lengths = torch.tensor([old + new for old, new in requests], dtype=torch.int32)
    out = torch.zeros(query.shape, dtype=dtype)
    attend(query, Cache(*cache.chunk(2, -1)), sinks, Step.of(starts, lengths, tables), options, out)
    assert_rounded_once(out, want, dtype)


def test_the_bookkeeping_does_what_vllms_kernels_do(engine):
    engine(runner_kernels.compare_bookkeeping, range(40))
    engine(runner_kernels.compare_block_tables, range(12))


def test_temperatures_log_probabilities_and_ranks_are_vllms(engine):
    engine(runner_kernels.compare_scores)


def test_sampling_follows_the_softmax_and_repeats_with_its_seed(engine):
    probabilities = torch.tensor([0.1, 0.0, 0.6, 0.3])
    logits, positions = probabilities.log().repeat(4000, 1), list(range(4000))
    temperatures, seeds = [1.0, 0.0, 1.0, 1.0], [-5, 1, -5, 6]
    drawn, greedy, same_seed, other_seed = (
        engine(runner_kernels.sample, logits, [request] * 4000, temperatures, seeds, positions) for request in range(4)
    )
    torch.testing.assert_close(torch.tensor(drawn).bincount() / 4000, probabilities, atol=0.03, rtol=0)
    assert 1 not in drawn
    assert set(greedy) == {2}
    assert drawn == same_seed != other_seed
    assert engine(runner_kernels.sample, logits[:9], [0] * 9, temperatures, seeds, positions[50:59]) == drawn[50:59]
