"""What only a GPU can show: real shapes, races, CUDA graphs and buffers past 2^31 values.

On a GPU the other kernel tests run there too, in place of the interpreter.
"""

import warnings
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from fp4_moe_kernels import SWIGLU, SWIGLU_OAI, Exchange, Fp4Experts, Tiles, Usage
from fp4_moe_kernels.backends.gpu.schedule import Batch, problems_of
from fp4_moe_kernels.backends.reference import ReferenceLayer
from fp4_moe_kernels.backends.selfcheck import compare
from fp4_moe_kernels.formats.spec import FORMATS
from support.cases import make_batch, make_weights, poisoned_memory

pytestmark = pytest.mark.gpu
MODES = pytest.mark.parametrize("activations", ["fp8", "nvfp4", "bf16"])


@pytest.fixture(autouse=True)
def _give_memory_back():
    """Several processes may run these tests on one GPU."""
    yield
    torch.cuda.empty_cache()


def checked_experts(weights, activations, activation=SWIGLU, **options):
    """The GPU's own kernels, never the fallback, and a function that checks one call of them twice."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*self-check")
        experts = Fp4Experts(weights, activations, activation=activation, **options)
    reference = ReferenceLayer(weights, activation, FORMATS[activations])

    def check(x, gates, ids, sample=slice(None)):
        out = compare(experts.layer, reference, x, gates, ids, tokens=sample)
        with poisoned_memory():
            assert torch.equal(experts(x, gates, ids), out), "two runs differ"

    return experts, check


@MODES
@pytest.mark.parametrize(
    ("format", "sizes", "top_k"),
    [
        pytest.param("nvfp4", (128, 2048, 768), 8, id="qwen3-30b"),
        pytest.param("nvfp4", (256, 7168, 256), 8, id="deepseek-tp8"),
        pytest.param("nvfp4", (8, 4096, 14336), 2, id="mixtral-8x7b"),
        pytest.param("mxfp4", (128, 2880, 2880), 4, id="gpt-oss-120b"),
    ],
)
def test_real_shapes(device, format, sizes, top_k, activations):
    """As in a server, the self-check first compiles and runs every kernel that a batch of up to 16,384 can need."""
    oss = format == "mxfp4"
    weights = make_weights(format, *sizes, device, bias=torch.bfloat16 if oss else None)
    _, check = checked_experts(
        weights, activations, SWIGLU_OAI if oss else SWIGLU, usage=Usage(top_k, max_tokens=16384)
    )
    for tokens in (1, 4, 16, 64, 256, 1024, 4096, 16384):
        check(*make_batch(weights, tokens, top_k), slice(None, None, 1 + tokens // 2048))


@MODES
@pytest.mark.parametrize("gemm", ["auto", "mma", "portable"])
def test_wild_routing(device, activations, gemm):
    weights = make_weights("nvfp4", 60, 2688, 2560, device)
    _, check = checked_experts(weights, activations, gemm=gemm, usage=Usage(3))
    for tokens in (1, 5, 41, 301, 601, 1001, 3001):
        x, gates, _ = make_batch(weights, tokens, 3)
        wild = torch.randint(-8, 68, (tokens, 3), generator=torch.Generator().manual_seed(tokens)).int().to(device)
        wild[::2, 1], wild[-1, 2] = wild[::2, 0], 2**31 - 1
        for ids in (wild, torch.full_like(wild, 59), torch.full_like(wild, -1)):
            check(x, gates.where((ids >= 0) & (ids < 60), torch.nan), ids)


@MODES
def test_a_tiny_layer_with_few_pairs_gives_the_same_bytes_many_times(device, activations):
    """Its kernels are so short that their launches overlap most. Run it in many processes, so that they take turns."""
    weights = make_weights("nvfp4", 9, device=device)
    _, check = checked_experts(weights, activations)
    x, gates, _ = make_batch(weights, 2100)
    choices = torch.tensor([0, 0, 0, 3, 3, 8] + [-1] * 74, dtype=torch.int32)
    for seed in range(200):
        ids = choices[torch.randint(80, gates.shape, generator=torch.Generator().manual_seed(seed))].to(device)
        with poisoned_memory():
            check(x, gates.where(ids >= 0, torch.nan), ids)


@pytest.mark.parametrize(
    ("activations", "dtype"), [("fp8", torch.bfloat16), ("bf16", torch.bfloat16), ("bf16", torch.float16)]
)
@pytest.mark.parametrize("gemm", ["auto", "mma"])
def test_every_tile_that_a_caller_can_choose(device, gemm, activations, dtype):
    weights = make_weights("nvfp4", 12, 1536, 1280, device, bias=dtype)
    experts, check = checked_experts(weights, activations, gemm=gemm, usage=Usage(dtype=dtype))
    shape = experts.layer.shape
    first, _ = problems_of(shape, Batch(1, 2, 12, dtype))
    for tile in shape.gemm.tiles(first):
        tiles = Tiles(first=replace(tile, group=3), second=replace(tile, split=3))
        experts.layer.shape = replace(shape, tiles=((range(1, 2000), tiles),))
        check(*make_batch(weights, 1500, dtype=dtype))


@MODES
@pytest.mark.parametrize("gemm", ["auto", "mma"])
@pytest.mark.parametrize("tokens", [1, 40, 3000])
def test_a_graph_replays_on_new_inputs(device, activations, tokens, gemm):
    weights = make_weights("nvfp4", 32, 2688, 512, device)
    experts, _ = checked_experts(weights, activations, gemm=gemm)
    inputs = make_batch(weights, tokens)
    experts(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # capture fails on any host synchronisation
        out = experts(experts(*inputs), *inputs[1:])
    for seed in (1, 2, 3):
        x, gates, ids = make_batch(weights, tokens, seed=seed)
        ids[1::3] = -1
        for tensor, new in zip(inputs, (x, gates, ids), strict=True):
            tensor.copy_(new)
        graph.replay()
        assert torch.equal(out, experts(experts(x, gates, ids), gates, ids))


@pytest.fixture(scope="module")
def one_rank(device, tmp_path_factory):
    rendezvous = tmp_path_factory.mktemp("nccl") / "rendezvous"
    dist.init_process_group("nccl", f"file://{rendezvous}", rank=0, world_size=1, device_id=device)
    yield
    dist.destroy_process_group()


@pytest.mark.xdist_group("nccl")
@MODES
@pytest.mark.parametrize("one_sided", [False, True])
def test_an_exchange_with_itself_gives_the_layers_bytes(device, one_rank, activations, one_sided):
    """One GPU cannot show a race between ranks, but it runs the kernels, NCCL and symmetric memory."""
    weights = make_weights("nvfp4", 8, 2688, 256, device)
    experts, _ = checked_experts(weights, activations)
    exchange = Exchange(experts.token_format(2), 8, capacity=64, device=device, one_sided=one_sided, timeout=5)
    inputs = make_batch(weights, 64)
    assert torch.equal(exchange(experts, *inputs), experts(*inputs))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = exchange(experts, *inputs)
    for seed in (1, 2):
        for tensor, new in zip(inputs, make_batch(weights, 64, seed=seed), strict=True):
            tensor.copy_(new)
        graph.replay()
        assert torch.equal(out, experts(*inputs))
    graph.reset()  # or NCCL would wait for it as the group is destroyed


@MODES
def test_a_token_gets_the_same_bytes_alone_and_in_a_batch(device, activations):
    weights = make_weights("nvfp4", 32, 2688, 512, device)
    experts, _ = checked_experts(weights, activations, batch_invariant=True)
    batch = make_batch(weights, 258)
    assert torch.equal(experts(*(tensor[:1] for tensor in batch)), experts(*batch)[:1])


@MODES
def test_buffers_past_two_billion_values(device, activations):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of free GPU memory")
    weights, tokens = make_weights("nvfp4", 3, 4096, 4096, device), 2**19 + 4096
    _, check = checked_experts(weights, activations, usage=Usage(1))
    torch.manual_seed(0)
    x = torch.randn(tokens, 4096, dtype=torch.bfloat16, device=device)
    ids = torch.randint(3, (tokens, 1), dtype=torch.int32, device=device)
    check(x, torch.rand(tokens, 1, device=device), ids, slice(60, None, 61))


def test_weights_past_two_billion_bytes(device):
    weights = make_weights("nvfp4", 160, 7168, 2048, device)
    _, check = checked_experts(weights, "nvfp4")
    x, gates, ids = make_batch(weights, 3)
    check(x, gates, 159 - ids % 2)
