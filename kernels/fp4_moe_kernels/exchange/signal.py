"""The handshake of a one-sided dispatch: tell each peer how many slots it got, and wait to be told."""

import time

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from fp4_moe_kernels.ops.numerics import INTERPRETED

NOT_YET = tl.constexpr(-1)  # all ones

if INTERPRETED:

    def _nanoseconds() -> tl.tensor:
        time.sleep(0.001)  # the peers may need this core
        return tl.full((), time.monotonic_ns(), tl.int64)

else:

    @triton.jit
    def _nanoseconds() -> tl.tensor:
        return globaltimer()


@triton.jit(do_not_specialize=["count", "rank", "ranks", "timeout_ms"])
def _handshake_kernel(
    flags_ptr: tl.tensor, peers_ptr: tl.tensor, counts_ptr: tl.tensor, count: tl.tensor, rank: tl.tensor,
    ranks: tl.tensor, timeout_ms: tl.tensor, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    """It follows the sending kernel on the stream, so a release here publishes all that kernel wrote."""
    peer = tl.arange(0, RANKS)
    ok = peer < ranks
    mine = flags_ptr + tl.load(peers_ptr + peer, ok, 0) // 8 + rank
    tl.atomic_xchg(mine, count.to(tl.int64), ok, sem="release", scope="sys")
    deadline = _nanoseconds() + timeout_ms.to(tl.int64) * 1_000_000
    counts = tl.where(ok, NOT_YET, 0).to(tl.int64)
    while (tl.min(counts) == NOT_YET) & (_nanoseconds() < deadline):
        waiting = counts == NOT_YET
        # Reading a flag also resets it for the next round.
        counts = tl.where(
            waiting, tl.atomic_xchg(flags_ptr + peer, NOT_YET, waiting, sem="acquire", scope="sys"), counts
        )
    tl.store(counts_ptr + peer, counts, ok)


def handshake(flags: Tensor, peers: Tensor, rank: int, count: int, timeout: float) -> Tensor:
    """The count that each peer signalled, or `NOT_YET` if it did not within `timeout` seconds.

    flags: this rank's int64 [ranks]. peers: how many bytes past this rank's buffer each peer's lies.
    """
    counts, ranks = flags.new_empty(len(peers)), len(peers)
    # One warp, so that all threads see the same clock and leave the loop together.
    _handshake_kernel[(1,)](
        flags,
        peers,
        counts,
        count,
        rank,
        ranks,
        int(timeout * 1000),
        max(32, triton.next_power_of_2(ranks)),
        num_warps=1,
    )
    return counts
