"""Dispatch and combine between real processes."""

import pytest

from fp4_moe_kernels import Fp4Experts, TokenFormat
from support import exchanges, oracle, wire
from support.cases import ACTIVATIONS
from support.exchanges import HIDDEN, TOP_K, WEIGHTS, batch_of
from support.ranks import ranks

pytestmark = pytest.mark.xdist_group("ranks")
COUNTS = [5, 0, 3, 1]
CASES = [
    {"counts": COUNTS},
    {"counts": [5] * 4, "routing": "one expert"},
    {"counts": [0] * 4},
    {"counts": [2, 4, 0, 5], "weighted": False},
    {"counts": [0, 3, 5, 0], "known": True},
]
SHARED = [{"counts": COUNTS, "shared": True}, {"counts": [5] * 4, "routing": "one expert", "shared": True}]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with ranks(tmp_path_factory.mktemp("ranks") / "rendezvous") as run:
        yield run


def assert_equals_one_rank(results, activations, counts, routing, tolerance=0.008):
    whole = Fp4Experts(WEIGHTS, activations)
    for rank, got in enumerate(results):
        want = whole(*batch_of(rank, counts, routing))
        assert got.shape == want.shape
        oracle.assert_rows_close(got, want, tolerance)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("routing", ["mixed", "one expert"])
@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_ranks_give_the_single_rank_result(run, size, activations, routing):
    results = run(size, exchanges.layer, activations, COUNTS, routing, {}, {})
    assert_equals_one_rank(results, activations, COUNTS, routing)


@pytest.mark.parametrize("one_sided", [False, True])
def test_the_triton_kernels_with_uneven_owners_and_several_rounds(run, one_sided):
    options = {"backend": "triton", "one_sided": one_sided, "owners": [1, 0, 1, 1, 0, 1, 0, 1], "capacity": 2}
    results = run(2, exchanges.layer, "nvfp4", [3, 1], "mixed", options, {"most_tokens": 5})
    assert_equals_one_rank(results, "nvfp4", [3, 1], "mixed")


@pytest.mark.parametrize("one_sided", [False, True])
@pytest.mark.parametrize(
    ("counts", "told"),
    [
        ([7, 0, 3, 4], {"token_counts": [7, 0, 3, 4]}),
        ([7, 0, 3, 4], {"token_counts": [7, 2, 5, 4]}),
        ([7, 0, 3, 4], {"most_tokens": 9}),
        ([0, 0, 0, 0], {}),
    ],
    ids=["counts", "padded counts", "limit", "all idle"],
)
def test_ranks_that_run_out_of_tokens_in_different_rounds(run, counts, told, one_sided):
    results = run(4, exchanges.layer, "bf16", counts, "mixed", {"capacity": 3, "one_sided": one_sided}, told)
    assert_equals_one_rank(results, "bf16", counts, "mixed")


def test_router_weights_that_scale_the_inputs_are_applied_once(run):
    assert all(run(2, exchanges.weights_on_inputs))


@pytest.mark.parametrize("one_sided", [False, True])
@pytest.mark.parametrize("told", [{}, {"most_tokens": 4}, {"token_counts": [3, 1]}], ids=str)
def test_nothing_waits_for_the_host_while_a_graph_is_captured(run, told, one_sided):
    assert all(run(2, exchanges.captured, [3, 1], one_sided, told))


def all_gather_and_reduce_scatter(counts, hidden, top_k):
    """vLLM's bytes. Each token goes to every other rank with int32 ids and FP32 weights, and comes back from each."""
    trips = sum(counts) * (len(counts) - 1)
    return wire.Sent(out=trips * (2 * hidden + 8 * top_k), back=trips * 2 * hidden)


def sum_of(sent_by_rank):
    return wire.Sent(*(sum(getattr(sent, way) for sent in sent_by_rank) for way in ("out", "back", "signals")))


def owners_of(counts, top_k):
    """For every token, the other ranks' numbers, once for each of its choices that they own."""
    size = len(counts)
    owners = [wire.routing_of(rank, counts[rank], top_k, size)[1] // wire.LOCAL_EXPERTS for rank in range(size)]
    return [choices[choices != rank] for rank in range(size) for choices in owners[rank]]


LOADS = {"even": [4] * 8, "uneven": [1, 1, 25, 1, 2, 1, 1, 1], "idle": [0, 0, 0, 0, 0, 32, 0, 0]}


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize(("one_sided", "share"), [(False, 0.65), (True, 0.45)])
def test_nvfp4_moves_a_fraction_of_vllms_bytes(run, load, one_sided, share):
    """With nothing but the tokens given, so the bytes that tell the counts are among them."""
    counts = LOADS[load]
    sent = sum_of(run(8, wire.bytes_of_a_layer, "nvfp4", 7168, 8, counts, one_sided, {}))
    stock = all_gather_and_reduce_scatter(counts, hidden=7168, top_k=8)
    assert sent.total <= share * stock.total

    # The meter has missed nothing: these are the figures in the docs.
    trips = 7 * sum(counts)
    if one_sided:
        wanted = sum(len(owners.unique()) for owners in owners_of(counts, top_k=8))
        assert sent == wire.Sent(out=wanted * 4032 + trips * 80, back=wanted * 14336, signals=3 * 56 * 8)
    else:
        assert sent == wire.Sent(out=trips * 4112 + 56 * 4, back=trips * 14336)


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize(
    ("activations", "top_k", "one_sided"),
    [
        *(("bf16", top_k, False) for top_k in (1, 2, 3, 4, 8)),
        pytest.param("bf16", 8, True, marks=pytest.mark.slow),
        ("fp8", 1, False),
    ],
)
def test_no_format_moves_more_than_vllm_either_way(run, load, activations, top_k, one_sided):
    counts = LOADS[load]
    sent = sum_of(run(8, wire.bytes_of_a_layer, activations, 128, top_k, counts, one_sided, {"token_counts": counts}))
    stock = all_gather_and_reduce_scatter(counts, hidden=128, top_k=top_k)
    assert 0 < sent.out <= stock.out
    assert 0 < sent.back <= stock.back
    assert sent.total <= stock.total


def test_most_tokens_pads_nothing_outside_a_graph(run):
    padded, plain = (
        run(4, wire.bytes_of_a_layer, "nvfp4", 128, 2, COUNTS, False, told) for told in ({"most_tokens": 60}, {})
    )
    assert padded == plain


def test_a_one_sided_combine_without_weights_returns_a_row_for_each_pair(run):
    sent = sum_of(run(4, wire.bytes_of_an_unweighted_combine, 128, 6, COUNTS))
    assert sent.back == 2 * 128 * sum(len(owners) for owners in owners_of(COUNTS, top_k=6))


@pytest.mark.parametrize(
    ("size", "backend", "name", "layout"),
    [
        (4, "torch", "nvfp4", "interleaved"),
        (2, "torch", "mxfp4", "cdna4"),
        (4, "torch", "fp8", "rows"),
        (2, "torch", "bf16", "rows"),
        (2, "triton", "nvfp4", "interleaved"),
        (2, "triton", "mxfp8", "cdna4"),
        (2, "triton", "bf16", "rows"),
    ],
)
def test_what_a_rank_receives(run, size, backend, name, layout):
    format = TokenFormat(name, HIDDEN, TOP_K, scale_layout=layout)
    assert run(size, exchanges.rounds, format, {"backend": backend}, CASES + SHARED) == [len(CASES + SHARED)] * size


@pytest.mark.parametrize(("size", "arena", "repeats"), [(2, True, 4), (4, False, 1)])
def test_one_sided_dispatch_for_many_rounds(run, size, arena, repeats):
    format = TokenFormat("nvfp4", HIDDEN, TOP_K, scale_layout="interleaved" if arena else "rows")
    options = {"one_sided": True, "arena": arena}
    assert run(size, exchanges.rounds, format, options, CASES * repeats) == [len(CASES) * repeats] * size


def test_a_peer_that_never_signals_is_an_error(run):
    assert all(run(2, exchanges.silent_peer))


def test_one_sided_ranks_that_disagree_on_the_counts_are_an_error(run):
    assert all(run(2, exchanges.other_counts))


def test_misuse_is_explained(run):
    assert all(run(2, exchanges.misuse))


def test_the_examples_of_the_python_page(run):
    assert run(8, exchanges.python_page) == [3 * rank for rank in range(8)]
