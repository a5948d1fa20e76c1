"""The `cpu` backend against the reference, half by half, and against the oracle."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4_moe_kernels import SWIGLU, SWIGLU_OAI, Activation, Fp4Experts, Projection, TokenFormat, Usage
from fp4_moe_kernels.backends import selfcheck
from fp4_moe_kernels.backends.cpu import layer as cpu_layer
from fp4_moe_kernels.backends.cpu import memory
from fp4_moe_kernels.backends.cpu.layer import CpuLayer
from fp4_moe_kernels.backends.reference import ReferenceLayer
from fp4_moe_kernels.formats.spec import get_format
from support import oracle
from support.cases import make_batch, make_weights, share_of

FORMATS = ["bf16", "nvfp4", "nvfp4:4/6", "nvfp4_static", "mxfp4", "mxfp8"]
BOTH_KINDS = pytest.mark.parametrize("activations", ["bf16", "nvfp4"])


def build(weights, activations, activation=SWIGLU):
    return CpuLayer(weights, activation, get_format(activations))


def checked(weights, activations, *call, activation=SWIGLU, **options):
    reference = ReferenceLayer(weights, activation, get_format(activations))
    return selfcheck.compare(build(weights, activations, activation), reference, *call, **options)


@pytest.fixture
def use_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("backend", "activations", "kernel"),
    [("auto", "nvfp4", "cpu"), ("cpu", "bf16", "cpu"), ("auto", "fp8", "torch"), ("torch", "bf16", "torch")],
)
def test_the_choice_of_kernel(backend, activations, kernel):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Fp4Experts(make_weights(), activations, backend=backend).kernel == kernel


@pytest.mark.parametrize("activations", FORMATS)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_format_with_clamps_and_biases(format, activations, dtype):
    weights = make_weights(format, 6, 160, 96, bias=dtype)
    x, gates, ids = make_batch(weights, 9, 3, dtype)
    out = checked(weights, activations, x * 4, gates, ids, activation=SWIGLU_OAI)
    assert out.dtype == dtype
    if activations == "bf16":
        want = oracle.moe(weights, "bf16", x * 4, gates, ids, SWIGLU_OAI)
        oracle.assert_rows_close(out, want, torch.finfo(dtype).eps / 2)


@pytest.mark.parametrize(
    "activation",
    [
        SWIGLU,
        SWIGLU_OAI,
        Activation(limit=1.0),
        Activation("silu_step", limit=0.5),
        Activation("gelu"),
        Activation("gelu_tanh"),
        Activation("relu2"),
        Activation("situ", gate_cap=1.5, up_cap=2.0),
        Activation("situ", gate_cap=4.0),
        *(Activation(name, gated=False) for name in ("silu", "gelu", "gelu_tanh", "relu2")),
    ],
    ids=lambda activation: f"{activation.function}-{activation.gated}",
)
def test_every_activation_to_fp32_precision(activation):
    """FP4 inputs are exact in both layers, and FP32 tokens keep the first half's result from being rounded."""
    weights = make_weights(experts=2, gated=activation.gated)
    x, gates, ids = make_batch(weights, 12, dtype=torch.float32)
    x *= torch.logspace(-5, 4, 12)[:, None]
    call = x, gates, ids, None, slice(None)
    got = build(weights, "nvfp4", activation).halves(*call).hidden
    want = ReferenceLayer(weights, activation, get_format("nvfp4")).halves(*call).hidden
    oracle.assert_rows_close(got, want, 1e-4 if activation.limit or activation.gate_cap else 2e-6)


@given(
    blocks=st.tuples(st.integers(1, 11), st.integers(1, 11)),
    tokens=st.sampled_from([1, 2, 7, 70, 200]),
    top_k=st.integers(1, 4),
    activations=st.sampled_from(FORMATS),
    gated=st.booleans(),
    id_type=st.sampled_from([torch.int32, torch.int64]),
    seed=st.integers(0, 999),
)
def test_any_size_and_routing(blocks, tokens, top_k, activations, gated, id_type, seed):
    weights = make_weights("nvfp4", 5, 16 * blocks[0], 16 * blocks[1], seed=seed, gated=gated)
    x, gates, _ = make_batch(weights, tokens, top_k, seed=seed)
    ids = torch.randint(-2, 7, gates.shape, generator=torch.Generator().manual_seed(seed), dtype=id_type)
    known = (ids >= 0) & (ids < 5)
    activation = Activation("silu", gated=gated)
    out = checked(weights, activations, x, gates.where(known, torch.nan), ids, activation=activation)
    assert torch.equal(out.any(1), known.any(1))


def test_int64_ids_do_not_wrap():
    weights = make_weights()
    x, gates, _ = make_batch(weights, 2)
    out = checked(weights, "nvfp4", x, gates, torch.tensor([[1, 2], [2**32 + 1, 2 - 2**32]]))
    assert out.any(1).tolist() == [True, False]


@pytest.mark.parametrize("map_type", [torch.int32, torch.int64])
def test_two_ranks_with_expert_maps_sum_to_one(map_type):
    weights = make_weights(experts=8, bias=torch.bfloat16)
    x, gates, ids = make_batch(weights, 7)
    ids[0, 0] = 8
    total = 0
    for mine in ([6, 0, 3, 4], [1, 7, 2, 5]):
        expert_map = torch.full((8,), -1, dtype=map_type)
        expert_map[mine] = torch.arange(4, dtype=map_type)
        total += checked(share_of(weights, mine), "nvfp4", x, gates, ids, expert_map).float()
    oracle.assert_rows_close(total, build(weights, "nvfp4")(x, gates, ids, None))


@pytest.mark.parametrize("expert_map", [torch.ones(4, dtype=torch.bool), torch.zeros(2, 2, dtype=torch.int32)])
def test_an_expert_map_of_another_type_or_shape_is_refused(expert_map):
    weights = make_weights()
    with pytest.raises(ValueError, match="expert_map must be int32 or int64"):
        Fp4Experts(weights)(*make_batch(weights, 2), expert_map)


@pytest.mark.parametrize("activations", FORMATS)
def test_tokens_that_arrive_as_messages_give_the_same_bytes(activations):
    weights = make_weights("nvfp4", 3, 160, 48)
    batch = make_batch(weights, 5)
    message = TokenFormat.of(get_format(activations), weights.hidden, 2)
    assert torch.equal(checked(weights, activations, *batch, message=message), checked(weights, activations, *batch))


@pytest.mark.parametrize("activations", FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_nan_rows_and_dirty_memory_leave_real_rows_alone(activations, dtype):
    weights = make_weights("nvfp4", 2, 144, 80)
    x, gates, ids = make_batch(weights, 8, dtype=dtype)
    layer = build(weights, activations, SWIGLU_OAI)
    clean = layer(x, gates, ids, None)
    layer(torch.full((40, 144), torch.nan, dtype=dtype), *make_batch(weights, 40)[1:], None)
    x[5] = torch.nan
    x[6, 143] = torch.nan
    x[7, 0] = torch.inf
    dirty = layer(x, gates, ids, None)
    assert torch.equal(dirty[:5], clean[:5])
    assert dirty[5:].isnan().all()


@pytest.mark.parametrize("activations", FORMATS)
def test_zero_and_tiny_rows(activations):
    weights = make_weights(experts=2)
    x, gates, ids = make_batch(weights, 3)
    x *= torch.tensor([[0.0], [2e-38], [1e-40]], dtype=x.dtype)
    assert not build(weights, activations)(x, gates, ids, None).any()


def test_sixteen_bit_tokens_keep_fifteen_bits_of_each_block():
    """Every mantissa of the block's largest value, either sign, and blocks of very different sizes."""
    weights = make_weights(experts=1, gated=False)
    x, gates, ids = make_batch(weights, 4096, top_k=1, dtype=torch.float32)
    x = x.clamp(-3.9, 3.9)
    x[:, ::16] = torch.linspace(4, 8, 2048).repeat_interleave(2)[:, None] * torch.tensor([[1], [-1]]).repeat(2048, 1)
    x *= torch.logspace(-12, 12, 4096, base=2).log2().round().exp2()[:, None]
    relu2 = Activation("relu2", gated=False)
    call = x, gates, ids, None, slice(None)
    want = ReferenceLayer(weights, relu2, get_format("bf16")).halves(*call).hidden
    oracle.assert_rows_close(build(weights, "bf16", relu2).halves(*call).hidden, want, 3e-4)


@BOTH_KINDS
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_every_scale_with_every_code_is_exact(format, activations):
    """Read the first GEMM's weights back through a unit matrix. Squared, they are still exact in FP32."""
    weights = make_weights(format, 1, 128, 256, gated=False)
    scales = (torch.arange(256) % 127 if format == "nvfp4" else 110 + torch.arange(256) % 18).byte()
    scales = scales[None, :, None].repeat(1, 1, weights.up.scales.shape[2])
    scales[0, 128:, 0] = scales.max()  # beside the largest scale, as well as alone
    codes = torch.rand(1, 256, 8, 16, generator=torch.Generator().manual_seed(0)).argsort().byte().flatten(2)
    up = Projection(codes[..., ::2] | codes[..., 1::2] << 4, scales, torch.ones(1))
    layer = build(replace(weights, up=up), activations, Activation("relu2", gated=False))
    routing = torch.ones(128, 1), torch.zeros(128, 1, dtype=torch.int32), None, slice(None)
    positive, negative = (layer.halves(sign * 2688 * torch.eye(128), *routing).hidden.sqrt() for sign in (1, -1))
    torch.testing.assert_close((positive - negative).T.double() / 2688, oracle.dense(up, format)[0], rtol=2e-7, atol=0)


@BOTH_KINDS
def test_a_token_gets_the_same_bytes_in_any_batch_and_on_any_number_of_threads(activations, use_threads):
    weights = make_weights("nvfp4", 2, 272, 176, bias=torch.bfloat16)
    batch = make_batch(weights, 700)  # more than the scratch memory holds at once
    layer = build(weights, activations)
    whole = checked(weights, activations, *batch)
    for threads in (1, 2, 5):
        use_threads(threads)
        for part in (slice(None), slice(0, 1), slice(699, 700), slice(250, 259)):
            assert torch.equal(layer(*(tensor[part] for tensor in batch), None), whole[part])


def test_python_threads_may_share_a_layer():
    weights = make_weights("nvfp4", 4, 512, 256)
    layer = build(weights, "nvfp4")
    batches = [make_batch(weights, 100, seed=seed) for seed in range(4)] * 10
    want = [layer(*batch, None) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(lambda batch: layer(*batch, None), batches), want))


def test_strided_inputs():
    weights = make_weights()
    batch = make_batch(weights, 4)
    expert_map = torch.tensor([3, 9, 2, 9, 1, 9, 0, 9])[::2]
    layer = build(weights, "nvfp4")
    want = layer(*batch, expert_map.clone())
    assert torch.equal(layer(*(tensor.T.contiguous().T for tensor in batch), expert_map), want)


def test_experts_permuted_in_place_give_the_same_bytes():
    weights = make_weights(bias=torch.bfloat16)
    x, gates, ids = make_batch(weights, 40, top_k=4, dtype=torch.float32)
    layer = build(weights, "nvfp4")
    order = torch.tensor([2, 0, 3, 1])
    before = layer(x, gates, ids, None)
    for parameter in layer.parameters():
        assert parameter.is_contiguous()
        parameter.copy_(parameter[order])
    assert torch.equal(layer(x, gates, order.argsort()[ids], None), before)


@pytest.mark.parametrize("assign", [False, True])
def test_new_weights_take_effect_and_leave_a_copy_alone(assign):
    new_weights = replace(make_weights(seed=1), input_scales=torch.tensor([100.0, 90.0]))
    experts = Fp4Experts(make_weights(), "nvfp4_static")
    other = Fp4Experts(new_weights, "nvfp4_static")
    batch = make_batch(new_weights, 3)
    before = experts(*batch)
    twin = copy.deepcopy(experts)
    experts.load_state_dict(other.state_dict(), assign=assign)
    assert torch.equal(experts(*batch), other(*batch))
    assert torch.equal(twin(*batch), before)


@pytest.mark.parametrize(
    ("format", "hidden", "intermediate"),
    [("mxfp4", 2880, 2880), ("nvfp4", 2688, 1856), ("nvfp4", 2816, 176), ("nvfp4", 1024, 512), ("nvfp4", 7168, 256)],
)
def test_weights_take_at_most_five_percent_more_than_in_the_checkpoint(format, hidden, intermediate):
    weights = make_weights(format, 1, hidden, intermediate, bias=torch.bfloat16 if format == "mxfp4" else None)
    stored = sum(t.nbytes for p in weights.projections.values() for t in vars(p).values() if t is not None)
    assert sum(parameter.nbytes for parameter in build(weights, "bf16").parameters()) <= 1.05 * stored


def test_layers_of_one_shape_share_their_scratch_memory():
    memory.scratch_for.cache_clear()
    weights = make_weights()
    for _ in range(3):
        build(weights, "nvfp4")(*make_batch(weights, 2), None)
    assert memory.scratch_for.cache_info().misses == 1


def test_kernels_that_fail_the_self_check_give_way_to_the_reference(monkeypatch):
    def slightly_wrong(*arguments):
        codes, scales, units = encode(*arguments)
        return codes, scales, units * 1.01

    encode = cpu_layer.encode_weights
    monkeypatch.setattr(cpu_layer, "encode_weights", slightly_wrong)
    weights = make_weights()
    try:
        with pytest.warns(RuntimeWarning, match="cpu kernels failed their self-check.*off by"):
            experts = Fp4Experts(weights, usage=Usage(top_k=3))
    finally:
        selfcheck.find_cpu_fault.cache_clear()
    assert experts.kernel == "torch"
