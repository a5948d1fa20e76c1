"""`Deltas`, on every backend: against the reference, and against LoRA's matrices merged into dense weights."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from fp4_moe_kernels import SWIGLU, SWIGLU_OAI, Activation, Deltas, Fp4Experts, Usage
from fp4_moe_kernels.backends.gpu.schedule import Batch, LayerShape, schedule_for
from fp4_moe_kernels.backends.reference import ReferenceLayer
from fp4_moe_kernels.backends.selfcheck import compare, find_fault
from fp4_moe_kernels.experts import best_gemm
from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_kernels.ops.adapt import Adapt
from fp4_moe_kernels.target import target_of
from support import oracle
from support.cases import make_batch, make_weights, poisoned_memory, share_of
from support.offline import GPUS, Case, compile_layer

RELU2 = Activation("relu2", gated=False)
sample = pytest.mark.sample


def make_deltas(weights, x, top_k=2):
    shape = (len(x), top_k, weights.intermediate)
    gate_up = torch.randn(*shape, 1 if weights.gate is None else 2, generator=torch.Generator().manual_seed(1))
    return Deltas(gate_up.flatten(2).to(x), torch.full(shape, torch.nan).to(x))


@pytest.mark.parametrize(
    ("format", "activations", "intermediate", "activation", "dtype"),
    [
        ("nvfp4", "bf16", 256, SWIGLU, torch.bfloat16),  # its rows are stored in the second GEMM's order
        ("nvfp4", "fp8", 496, SWIGLU, torch.float16),  # likewise, and padded
        ("mxfp4", "bf16", 96, SWIGLU_OAI, torch.float16),
        ("nvfp4", "nvfp4", 80, SWIGLU, torch.bfloat16),
        ("mxfp4", "mxfp8", 160, RELU2, torch.bfloat16),
    ],
)
@sample(gemm="hopper", intermediate=256)
@sample(gemm="blackwell", intermediate=80)
def test_deltas_go_in_before_the_activation(build, device, format, activations, intermediate, activation, dtype):
    weights = make_weights(format, 3, 128, intermediate, device, gated=activation.gated, bias=dtype)
    x, gates, ids = make_batch(weights, 3, dtype=dtype)
    ids[1, 0] = -1
    with poisoned_memory():
        build(weights, activations, activation)(x, gates, ids, deltas=make_deltas(weights, x))


@pytest.mark.parametrize("tokens", [1, 9], ids=["unsorted", "sorted"])
@sample(gemm="hopper", tokens=1)
def test_a_split_product_on_a_rank_with_some_of_the_experts(build, device, tokens):
    weights = make_weights("nvfp4", 8, 2688, 128, device)
    x, gates, ids = make_batch(weights, tokens)
    ids[0] = torch.tensor([5, 0])  # one expert of this rank, and one of another
    expert_map = torch.tensor([-1, -1, 0, -1, -1, 1, -1, -1], dtype=torch.int32, device=device)
    subject = build(share_of(weights, [2, 5]), "bf16", processors=132)
    assert tokens > 1 or subject.layer.schedule(x, ids, expert_map, has_deltas=True).first.tile.split > 1
    subject(x, gates, ids, expert_map, deltas=make_deltas(weights, x))


@pytest.mark.parametrize("activations", ["bf16", "nvfp4", "mxfp8"])
@pytest.mark.parametrize(("activation", "dtype"), [(SWIGLU_OAI, torch.bfloat16), (RELU2, torch.float16)])
def test_the_cpu_kernels_on_more_tokens_than_they_take_at_once(activations, activation, dtype):
    weights = make_weights("mxfp4", 4, 64, 96, gated=activation.gated, bias=dtype)
    experts = Fp4Experts(weights, activations, activation=activation)
    reference = ReferenceLayer(weights, activation, FORMATS[activations])
    x, gates, ids = make_batch(weights, 2100, dtype=dtype)
    ids[::7, 1] = -1
    assert experts.kernel == "cpu"
    compare(experts.layer, reference, x, gates, ids, deltas=make_deltas(weights, x))


@pytest.mark.parametrize("backend", ["torch", "cpu", "triton"])
def test_lora_through_deltas_is_lora_merged_into_the_weights(backend, device):
    weights = make_weights(device=device if backend == "triton" else "cpu")
    x, gates, ids = make_batch(weights, 5)
    dense = {name: oracle.dense(part, "nvfp4").to(x.device) for name, part in weights.projections.items()}
    changes = {name: matrices.roll(1, 0).flip(1) for name, matrices in dense.items()}

    def times(matrices, rows):
        return torch.einsum("tkoi,tki->tko", matrices[ids.long()], rows.double())

    rows = x[:, None].expand(-1, 2, -1)
    gate_up = torch.cat([times(changes["gate"], rows), times(changes["up"], rows)], dim=2).to(x.dtype)
    deltas = Deltas(gate_up, x.new_empty(5, 2, weights.intermediate))
    got = Fp4Experts(weights, backend=backend)(x, gates, ids, deltas=deltas)
    got = got + (gates[..., None] * times(changes["down"], deltas.activated)).sum(1)
    merged = {name: dense[name] + changes[name] for name in dense}
    hidden = SWIGLU(times(merged["gate"], rows), times(merged["up"], rows))
    oracle.assert_rows_close(got, (gates[..., None] * times(merged["down"], hidden)).sum(1), 0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensor: tensor[:, :, :32], r"deltas.activated must be torch.bfloat16 \[3, 2, 64\]"),
        (lambda tensor: tensor.float(), "not torch.float32"),
        (lambda tensor: tensor.mT.contiguous().mT, "must be contiguous"),
    ],
)
def test_deltas_that_do_not_fit_are_refused(change, message):
    weights = make_weights()
    x, gates, ids = make_batch(weights, 3)
    deltas = make_deltas(weights, x)
    with pytest.raises(ValueError, match=message):
        Fp4Experts(weights, backend="torch")(x, gates, ids, deltas=deltas._replace(activated=change(deltas.activated)))


def portable_shape(device, hidden=128):
    gemm = best_gemm(target_of(device, "triton"), FORMATS["nvfp4"], FORMATS["bf16"], "portable")
    return LayerShape(gemm, hidden, 128, 2, SWIGLU, batch_invariant=True)


def test_only_a_call_with_deltas_gets_other_kernels(device):
    batch = Batch(300, 2, 2, torch.bfloat16)
    plain = schedule_for(portable_shape(device), batch)
    adapted = schedule_for(portable_shape(device), batch._replace(has_deltas=True))
    assert plain.requantize is None
    assert not plain.first.launch.plan.leaves_sums
    assert isinstance(adapted.requantize, Adapt)
    assert replace(adapted, first=plain.first, requantize=None) == plain


def test_the_self_check_finds_kernels_that_drop_the_deltas(device):
    adapt = Adapt.__call__

    def without_deltas(self, sums, deltas, *arguments):
        return adapt(self, sums, deltas._replace(gate_up=torch.zeros_like(deltas.gate_up)), *arguments)

    with mock.patch.object(Adapt, "__call__", without_deltas):
        assert "first half" in find_fault(portable_shape(device, 144), Usage(with_deltas=True), None, device)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "activations"),
    [("sm_80", "bf16"), ("sm_90", "bf16"), ("sm_90", "fp8"), ("sm_100", "nvfp4"), ("sm_120", "nvfp4")],
)
def test_every_tile_builds_with_deltas(compiler, gpu, activations):
    binaries = compiler(compile_layer, Case(gpu, 2048, 768, 128, 8, "nvfp4", activations, deltas=True))
    assert "_adapt_kernel" in {binary.name for binary in binaries}
    for binary in binaries:
        assert binary.shared <= GPUS[gpu].shared_memory, binary.plan
        assert ("griddepcontrol.wait" in binary.assembly) == binary.is_dependent, binary.name


@pytest.mark.gpu
@pytest.mark.parametrize("activations", ["bf16", "fp8"])
def test_every_schedule_passes_the_self_check_and_a_graph_follows_new_deltas(device, activations):
    weights = make_weights("nvfp4", 16, 2048, 768, device)
    experts = Fp4Experts(weights, activations, usage=Usage(top_k=4, max_tokens=2048, with_deltas=True))
    assert experts.kernel != "portable"
    x, gates, ids = make_batch(weights, 33, top_k=4)
    deltas = make_deltas(weights, x, top_k=4)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = experts(x, gates, ids, deltas=deltas)
    deltas.gate_up.neg_()
    graph.replay()
    reference = ReferenceLayer(weights, SWIGLU, FORMATS[activations])
    assert torch.equal(got, compare(experts.layer, reference, x, gates, ids, deltas=deltas))
