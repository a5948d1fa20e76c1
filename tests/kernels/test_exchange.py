"""Dispatch and combine between real processes."""

import pytest

from fp4_moe_kernels import Fp4Experts, TokenFormat
from support import exchanges, oracle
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
]
SHARED = [{"counts": COUNTS, "shared": True}, {"counts": [5] * 4, "routing": "one expert", "shared": True}]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with ranks(tmp_path_factory.mktemp("ranks") / "rendezvous") as run:
        yield run


def assert_equals_one_rank(results, activations, counts, routing, tolerance=0.008):
    whole = Fp4Experts(WEIGHTS, activations)
    for rank, (got, _) in enumerate(results):
        want = whole(*batch_of(rank, counts, routing))
        assert got.shape == want.shape
        oracle.assert_rows_close(got, want, tolerance)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("routing", ["mixed", "one expert"])
@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_ranks_give_the_single_rank_result(run, size, activations, routing):
    assert_equals_one_rank(run(size, exchanges.layer, activations, COUNTS, routing, {}), activations, COUNTS, routing)


@pytest.mark.parametrize("one_sided", [False, True])
def test_the_triton_kernels_with_uneven_owners_and_several_rounds(run, one_sided):
    options = {
        "backend": "triton",
        "one_sided": one_sided,
        "owners": [1, 0, 1, 1, 0, 1, 0, 1],
        "capacity": 2,
        "most_tokens": 5,
    }
    assert_equals_one_rank(run(2, exchanges.layer, "nvfp4", [5, 3], "mixed", options), "nvfp4", [5, 3], "mixed")


def test_only_the_slots_of_the_largest_batch_are_sent(run):
    options = {"capacity": 4, "most_tokens": 5}
    results = run(4, exchanges.layer, "nvfp4", COUNTS, "mixed", options)
    assert_equals_one_rank(results, "nvfp4", COUNTS, "mixed")
    slot, row = TokenFormat("nvfp4", HIDDEN, TOP_K).msg_size + 16, 2 * HIDDEN
    assert all(sent == [4 * 4 * slot, 4 * 4 * row, 4 * slot, 4 * row] for _, sent in results)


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
    assert run(size, exchanges.rounds, format, {"backend": backend}, CASES + SHARED) == [6] * size


@pytest.mark.parametrize(("size", "arena", "repeats"), [(2, True, 8), (4, False, 1)])
def test_one_sided_dispatch_for_many_rounds(run, size, arena, repeats):
    format = TokenFormat("nvfp4", HIDDEN, TOP_K, scale_layout="interleaved" if arena else "rows")
    options = {"one_sided": True, "arena": arena}
    assert run(size, exchanges.rounds, format, options, CASES * repeats) == [4 * repeats] * size


def test_a_peer_that_never_signals_is_an_error(run):
    assert all(run(2, exchanges.silent_peer))


def test_misuse_is_explained(run):
    assert all(run(2, exchanges.misuse))
