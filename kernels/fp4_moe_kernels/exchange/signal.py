"""The handshake of a one-sided exchange: signal a number to every peer, and wait for theirs."""

import time

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from fp4_moe_kernels.ops.numerics import INTERPRETED

NOT_YET = tl.constexpr(-1)  # all ones

if INTERPRETED:

    def _nanoseconds() -> tl.tensor:
        time.sleep(0.01)  # the peers may need this core
        return tl.full((), time.monotonic_ns(), tl.int64)

else:

    @triton.jit
    def _nanoseconds() -> tl.tensor:
        return globaltimer()


@triton.jit(do_not_specialize=["value", "rank", "num_ranks", "timeout_ms"])
def _handshake_kernel(
    flags_ptr: tl.tensor,
    peer_offsets_ptr: tl.tensor,
    signalled_ptr: tl.tensor,
    value: tl.tensor,
    rank: tl.tensor,
    num_ranks: tl.tensor,
    timeout_ms: tl.tensor,
    PADDED_RANKS: tl.constexpr,
) -> None:
    """It follows the writing kernel on the stream, so a release here publishes all that kernel wrote."""
    peer = tl.arange(0, PADDED_RANKS)
    is_peer = peer < num_ranks
    own_flag_at_peer = flags_ptr + tl.load(peer_offsets_ptr + peer, mask=is_peer, other=0) // 8 + rank
    tl.atomic_xchg(own_flag_at_peer, value.to(tl.int64), is_peer, sem="release", scope="sys")
    deadline = _nanoseconds() + timeout_ms.to(tl.int64) * 1_000_000
    signalled = tl.where(is_peer, NOT_YET, 0).to(tl.int64)
    while (tl.min(signalled) == NOT_YET) & (_nanoseconds() < deadline):
        is_awaited = signalled == NOT_YET
        # Reading a flag also resets it for the next round.
        flag = tl.atomic_xchg(flags_ptr + peer, NOT_YET, is_awaited, sem="acquire", scope="sys")
        signalled = tl.where(is_awaited, flag, signalled)
    tl.store(signalled_ptr + peer, signalled, mask=is_peer)


def handshake(flags: Tensor, peer_offsets: Tensor, rank: int, value: int, timeout: float) -> Tensor:
    """int64 [ranks]: the value that each peer signalled, or `NOT_YET` if it did not within `timeout` seconds.

    flags: this rank's int64 [at least ranks].
    peer_offsets: int64 [ranks], how many bytes past `flags` each peer's lie.
    value: from 0 up to 2^31 - 1.
    """
    num_ranks = len(peer_offsets)
    signalled = flags.new_empty(num_ranks)
    _handshake_kernel[(1,)](
        flags,
        peer_offsets,
        signalled,
        value,
        rank,
        num_ranks,
        timeout_ms=int(timeout * 1000),
        PADDED_RANKS=max(32, triton.next_power_of_2(num_ranks)),
        num_warps=1,  # so that all threads see the same clock, and leave the loop together
    )
    return signalled
