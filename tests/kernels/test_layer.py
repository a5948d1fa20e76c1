"""The Triton layer on each GEMM. Calling a subject checks both halves against the reference.

With no GPU, all but the portable cases are simulated, and only those that `sample` names run by default.
"""

from dataclasses import replace

import pytest
import torch

from fp4_moe_kernels import SWIGLU, SWIGLU_OAI, Activation, Projection, TokenFormat
from fp4_moe_kernels.ops.quantize import GemmInput
from fp4_moe_kernels.ops.route import Routing
from support import oracle
from support.cases import ACTIVATIONS, make_batch, make_weights, poisoned_memory, share_of

PAIRS = [("nvfp4", "nvfp4"), ("mxfp4", "mxfp8"), ("nvfp4", "fp8"), ("mxfp4", "bf16")]
sample = pytest.mark.sample


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@sample(format="nvfp4", activations="nvfp4")
@sample(gemm="hopper", format="nvfp4", activations="nvfp4_static")
@sample(gemm="blackwell", format="nvfp4", activations="nvfp4_static")
@sample(gemm="hopper", format="mxfp4", activations="mxfp4")
@sample(gemm="blackwell", format="mxfp4", activations="mxfp4")
@sample(gemm="hopper", format="mxfp4", activations="mxfp8")
@sample(gemm="blackwell", format="mxfp4", activations="mxfp8")
@sample(gemm="tcgen05", format="mxfp4", activations="mxfp4")
@sample(activations="fp8", gemm="hopper")
@sample(activations="bf16", gemm="hopper")
def test_every_format(build, device, format, activations):
    weights = make_weights(format, 4, 256, 128, device)
    batch = make_batch(weights, 5)
    got = build(weights, activations)(*batch)
    # Where a value lies at a rounding boundary, the two sides may choose different codes.
    tolerance = 0.006 if activations == "bf16" else 0.08
    oracle.assert_rows_close(got, oracle.moe(weights, activations, *batch), tolerance)


@pytest.mark.parametrize(("format", "activations"), PAIRS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@sample(activations="nvfp4", dtype=torch.float16)
@sample(gemm="hopper", activations="bf16", dtype=torch.bfloat16)
def test_clamps_and_biases(build, device, format, activations, dtype):
    weights = make_weights(format, 3, 160, 96, device, bias=dtype)
    x, gates, ids = make_batch(weights, 3, dtype=dtype)
    assert build(weights, activations, SWIGLU_OAI)(x * 10, gates, ids).dtype == dtype


@pytest.mark.parametrize("gemm", ["portable", "mma", "hopper"])
@sample()
def test_fp16_tokens_are_not_rounded_to_bf16(build, device):
    weights = make_weights(device=device)
    batch = make_batch(weights, 3, dtype=torch.float16)
    oracle.assert_rows_close(build(weights, "bf16")(*batch), oracle.moe(weights, "bf16", *batch), 0.001)


@pytest.mark.parametrize(
    "activation",
    [
        Activation(limit=1.0),
        Activation("silu_step", limit=0.5),
        Activation("gelu"),
        Activation("gelu_tanh"),
        Activation("relu2"),
        Activation("situ", gate_cap=1.5, up_cap=2.0),
        *(Activation(name, gated=False) for name in ("silu", "gelu", "gelu_tanh", "relu2")),
    ],
    ids=lambda activation: f"{activation.function}-{activation.gated}",
)
@sample(gemm="hopper", activation=Activation("situ", gate_cap=1.5, up_cap=2.0))
@sample(gemm="blackwell", activation=Activation("gelu", gated=False))
def test_every_activation(build, device, activation):
    weights = make_weights(experts=2, device=device, gated=activation.gated, bias=torch.bfloat16)
    assert build(weights, "nvfp4", activation)(*make_batch(weights, 2)).any()


@pytest.mark.parametrize(("hidden", "intermediate"), [(16, 16), (144, 240), (272, 176), (48, 368)])
@pytest.mark.parametrize("activations", ["nvfp4", "fp8", "bf16", "mxfp4"])
@sample(hidden=144, activations="nvfp4")
@sample(gemm="hopper", hidden=48, activations="bf16")
def test_any_multiple_of_the_block_size(build, device, hidden, intermediate, activations):
    weights = make_weights("nvfp4", 2, hidden, intermediate, device)
    assert build(weights, activations)(*make_batch(weights, 2)).shape == (2, hidden)


@pytest.mark.parametrize(("format", "activations"), PAIRS[::2])
@pytest.mark.parametrize(("tokens", "method"), [(1, "direct"), (9, "scan"), (150, "scan"), (2100, "count")])
@sample(activations="nvfp4", tokens=1)
@sample(gemm="hopper", activations="fp8", tokens=2100)
@sample(gemm="blackwell", activations="nvfp4", tokens=150)
def test_ragged_empty_repeated_and_absent_experts(build, device, format, activations, tokens, method):
    weights = make_weights(format, 9, device=device)
    x, gates, _ = make_batch(weights, tokens)
    generator = torch.Generator().manual_seed(1)
    choices = torch.tensor([0, 0, 0, 3, 3, 8, -1, 9, -7, 2**31 - 1] + [-1] * (tokens // 30))
    ids = choices[torch.randint(len(choices), gates.shape, generator=generator)].int().to(device)
    ids[0], ids[1::7] = torch.tensor([8, -1]), -1
    known = (ids >= 0) & (ids < 9)
    subject = build(weights, activations)
    assert subject.schedule(x, gates, ids).dispatch.main.plan.route.method == method
    out = subject(x, gates.where(known, torch.nan), ids)
    assert torch.equal(out.any(1), known.any(1))


@pytest.mark.parametrize("tokens", [1, 6])
@sample()
def test_no_token_has_an_expert(build, device, tokens):
    weights = make_weights(experts=8, device=device, bias=torch.bfloat16)
    x, gates, ids = make_batch(weights, tokens)
    assert not build(weights, "nvfp4")(x, gates * torch.nan, ids * 0 - 1).any()


@sample(gemm="hopper")
def test_int64_ids_do_not_wrap(build, device):
    weights = make_weights(device=device)
    x, gates, _ = make_batch(weights, 2)
    out = build(weights, "nvfp4")(x, gates, torch.tensor([[1, 2], [2**32 + 1, 2 - 2**32]], device=device))
    assert out.any(1).tolist() == [True, False]


@pytest.mark.parametrize("tokens", [20, 50, 100, 200])
@sample(tokens=100)
def test_full_half_and_quarter_tiles(build, device, tokens):
    weights = make_weights(experts=4, device=device, bias=torch.bfloat16)
    x, gates, ids = make_batch(weights, tokens, top_k=1)
    shares = torch.tensor([0.7, 0.97, 1.0]) * tokens
    ids[:, 0] = torch.bucketize(torch.arange(tokens), shares)
    assert build(weights, "nvfp4")(x, gates, ids).any(1).all()


@pytest.mark.parametrize("activations", ["fp8", "bf16", "nvfp4"])
@pytest.mark.parametrize("activation", [SWIGLU_OAI, Activation("relu2", gated=False)], ids=["gated", "plain"])
@pytest.mark.parametrize("long", ["first", "second"])
@sample(gemm="hopper", activations="bf16", activation=SWIGLU_OAI, long="first")
def test_split_k(build, device, activations, activation, long):
    sizes = (2688, 128) if long == "first" else (128, 2688)
    weights = make_weights(
        "nvfp4", 1 if long == "second" else 4, *sizes, device, gated=activation.gated, bias=torch.bfloat16
    )
    batch = make_batch(weights, 1, top_k=1)
    subject = build(weights, activations, activation, processors=132)
    assert getattr(subject.schedule(*batch), long).tile.split > 1
    subject(*batch)


@pytest.mark.parametrize("tokens", [1, 7])
@sample(tokens=7)
def test_two_ranks_with_expert_maps_sum_to_one(build, device, tokens):
    weights = make_weights(experts=8, device=device, bias=torch.bfloat16)
    x, gates, ids = make_batch(weights, tokens)
    total = 0
    for mine in ([6, 0, 3, 4], [1, 7, 2, 5]):
        expert_map = torch.full((8,), -1, dtype=torch.int32, device=device)
        expert_map[mine] = torch.arange(4, dtype=torch.int32, device=device)
        total += build(share_of(weights, mine), "nvfp4")(x, gates, ids, expert_map).float()
    oracle.assert_rows_close(total, build(weights, "nvfp4").unchecked(x, gates, ids))


@pytest.mark.parametrize("activations", ACTIVATIONS)
@sample(gemm="hopper", activations="fp8")
@sample(gemm="mma", activations="fp8")
@sample(activations="nvfp4")
def test_tokens_that_arrive_as_messages_give_the_same_bytes(build, device, activations):
    weights = make_weights(
        "mxfp4" if "mx" in activations else "nvfp4", 2, 160 if "mx" in activations else 144, 64, device
    )
    batch, subject = make_batch(weights, 3), build(weights, activations)
    message = TokenFormat.of(subject.layer.shape.gemm.input_format, weights.hidden, 2)
    assert torch.equal(subject(*batch, message=message), subject.unchecked(*batch))


@sample()
def test_experts_permuted_in_place_give_the_same_bytes(build, device):
    weights = make_weights(device=device, bias=torch.bfloat16)
    x, gates, ids = make_batch(weights, 4)
    subject, order = build(weights, "nvfp4"), torch.tensor([2, 0, 3, 1], device=device)
    before = subject.unchecked(x, gates, ids)
    for parameter in subject.layer.parameters():
        assert parameter.is_contiguous()
        parameter.copy_(parameter[order])
    assert torch.equal(subject.unchecked(x, gates, order.argsort()[ids].int()), before)


@pytest.mark.parametrize(("format", "activations"), PAIRS)
@sample(gemm="hopper", activations="fp8")
@sample(gemm="blackwell", activations="nvfp4")
def test_nan_rows_and_dirty_memory_leave_real_rows_alone(build, device, format, activations):
    weights = make_weights(format, 2, 160, 96, device)
    x, gates, ids = make_batch(weights, 8)
    subject = build(weights, activations, SWIGLU_OAI)
    clean = subject.unchecked(x, gates, ids)
    x[5], x[6, 7], x[7, 0] = torch.nan, torch.nan, torch.inf
    with poisoned_memory():
        dirty = subject.unchecked(x, gates, ids)
    assert torch.equal(dirty[:5], clean[:5])
    assert dirty[5:7].isnan().all()


@pytest.mark.parametrize(("format", "activations"), PAIRS)
@sample(gemm="hopper", activations="fp8")
@sample(gemm="blackwell", activations="nvfp4")
def test_zero_and_tiny_rows(build, device, format, activations):
    weights = make_weights(format, 2, device=device)
    x, gates, ids = make_batch(weights, 3)
    x *= torch.tensor([[0.0], [2e-38], [1e-40]], dtype=x.dtype, device=device)
    assert not build(weights, activations).unchecked(x, gates, ids).any()


@sample()
def test_strided_and_misaligned_inputs(build, device):
    weights = make_weights(device=device)
    x, gates, ids = make_batch(weights, 4)
    subject = build(weights, "nvfp4")
    want = subject.unchecked(x[1:].clone(), gates[1:].clone(), ids[1:].clone())
    assert torch.equal(subject.unchecked(x.T.contiguous().T[1:], gates[1:], ids[1:]), want)


@pytest.mark.parametrize("gemm", ["portable", "mma", "hopper"])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize(
    ("activations", "dtype"), [("bf16", torch.bfloat16), ("bf16", torch.float16), ("fp8", torch.bfloat16)]
)
@sample(gemm="hopper", format="nvfp4")
@sample(gemm="mma", format="mxfp4", activations="bf16")
def test_every_scale_with_every_code(build, device, format, activations, dtype):
    """Read the second GEMM's weights back through a unit matrix."""
    weights = make_weights(format, 1, 256, 128, device)
    scales = (torch.arange(256) % 127 if format == "nvfp4" else 110 + torch.arange(256) % 18).byte()
    scales = scales[None, :, None].repeat(1, 1, weights.down.scales.shape[2])
    scales[0, 128:, 0] = scales.max()  # beside the largest scale, as well as alone
    codes = torch.rand(1, 256, 8, 16, generator=torch.Generator().manual_seed(0)).argsort().byte().flatten(2)
    down = Projection(*(t.to(device) for t in (codes[..., ::2] | codes[..., 1::2] << 4, scales, torch.ones(1))))
    subject = build(replace(weights, down=down), activations, SWIGLU)
    x, gates, ids = make_batch(weights, 128, top_k=1, dtype=dtype)
    coding = subject.layer.shape.gemm.coding(128, dtype)
    unit = torch.eye(128)[:, coding.order.columns(128) if coding.order else slice(None)].to(device, coding.dtype)
    second = subject.schedule(x, gates, ids).second
    starts = range(0, 128, second.tile.pairs)
    entries = [[len(starts), 128, 0, 0], *([0, start, start + second.tile.pairs, 0] for start in starts)]
    table = torch.tensor(entries, dtype=torch.int32, device=device)
    got = second(GemmInput(unit), subject.layer.second, Routing(ids, None, tile_table=table), dtype)

    error = (got.T.cpu().double() - oracle.dense(down, format, activations == "fp8")[0]).abs()
    values = oracle.block_scales(down, format)[0]
    top = values.amax(1, keepdim=True)
    # Only FP8 weights a thousand times under their row's largest may be inexact.
    inexact = (values > 0) & (values < top / 1024) & (activations == "fp8")
    assert (error <= inexact.repeat_interleave(128 // values.shape[1], 1) * top / 1024).all()
