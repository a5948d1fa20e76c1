"""The sending kernel: it quantizes a token once, and writes its message to every rank that needs it.

It writes through a table of destinations, which may be local staging for a collective or the peers' own
memory. Token t takes slot t at each destination. A rank that owns none of the token's experts gets only the
trailer, from which it sees that the slot is not for it.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.formats import message
from fp4_moe_kernels.formats.layouts import ScaleLayout
from fp4_moe_kernels.formats.message import TokenFormat
from fp4_moe_kernels.ops.launch import Launch, aligned, bind
from fp4_moe_kernels.ops.layouts import store_scales
from fp4_moe_kernels.ops.numerics import bits_of
from fp4_moe_kernels.ops.quantize import RowCoding, encode_rows, load_rows
from fp4_moe_kernels.target import Features

NO_EXPERT = tl.constexpr(message.NO_EXPERT)


@dataclass(frozen=True)
class SendPlan:
    message: TokenFormat
    coding: RowCoding
    slot_size: int  # a message, and behind it the FP32 router weights if those are sent
    ranks: int = 1
    rank: int = 0
    num_experts: int = 0
    arena: ScaleLayout | None = None

    @property
    def copied(self) -> int:
        """Bytes of each input row that pass through unchanged. If any do, no quantizer is compiled in."""
        if self.message.prequantized:
            return self.message.token_size
        return 0 if self.message.spec.element else self.message.payload_size

    @property
    def trailer_start(self) -> int:
        return self.copied or self.message.scales_offset + self.message.num_scales


@triton.jit
def place(word: tl.tensor, at: tl.tensor, START: tl.constexpr, SIZE: tl.constexpr, WORD: tl.constexpr) -> tl.tensor:
    """The bytes at offsets `at` of a field of WORD-byte numbers, and 0 outside it."""
    return tl.where((at >= START) & (at < START + SIZE), word >> 8 * ((at - START) & (WORD - 1)) & 0xFF, 0)


@triton.jit
def build_trailer(
    ids_ptr: tl.tensor, weights_ptr: tl.tensor, token: tl.tensor, live: tl.tensor, at: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    """Byte by byte, since a small alignment leaves the fields anywhere."""
    M: tl.constexpr = P.message
    slot = (at - M.topk_info_offset) >> 1
    id = tl.load(ids_ptr + token * M.top_k + slot, live & (slot >= 0) & (slot < M.top_k), -1)
    id = tl.where((id >= 0) & (id < NO_EXPERT), id, NO_EXPERT).to(tl.int32)
    trailer = place(token.to(tl.int32), at, M.src_info_offset, 4, 4) | place(id, at, M.topk_info_offset, 2 * M.top_k, 2)
    if weights_ptr is not None:
        slot = (at - M.msg_size) >> 2
        weight = tl.load(weights_ptr + token * M.top_k + slot, live & (slot >= 0) & (slot < M.top_k), 0.0)
        trailer |= place(bits_of(weight), at, M.msg_size, 4 * M.top_k, 4)
    return trailer


@triton.jit(do_not_specialize=["tokens", "first_slot", "rank_stride"])
def _send_kernel(
    x_ptr: tl.tensor, global_ptr: tl.tensor, ids_ptr: tl.tensor, weights_ptr: tl.tensor, owners_ptr: tl.tensor,
    out_ptr: tl.tensor, peers_ptr: tl.tensor, arena_ptr: tl.tensor, arena_rows_ptr: tl.tensor, tokens: tl.tensor,
    first_slot: tl.tensor, rank_stride: tl.tensor, P: tl.constexpr,
) -> None:  # fmt: skip
    """One program to a slot; slots past the last token get a trailer with no expert.

    Rank r's slots begin `first_slot + r * rank_stride` slots and `peers[r]` bytes past `out_ptr`.
    """
    M: tl.constexpr = P.message
    C: tl.constexpr = P.coding
    ARENA: tl.constexpr = P.arena
    token = tl.program_id(0).to(tl.int64)
    live, one = token < tokens, tl.arange(0, 1)
    at = P.trailer_start + tl.arange(0, triton.next_power_of_2(P.slot_size - P.trailer_start))
    trailer = build_trailer(ids_ptr, weights_ptr, token, live, at, P)
    if P.copied:
        byte = tl.arange(0, triton.next_power_of_2(P.copied))[None, :]
        body = tl.load(x_ptr.to(tl.pointer_type(tl.uint8)) + token * P.copied + byte, live & (byte < P.copied), 0)
        if ARENA is not None:
            block = tl.arange(0, triton.next_power_of_2(ARENA.width))[None, :]
            scales = tl.load(x_ptr + token * P.copied + M.scales_offset + block, live & (block < M.num_scales), 0)
    else:
        x = load_rows(x_ptr, token + one, token + one < tokens, M.hidden, C)
        body, scales, row_scale = encode_rows(x, global_ptr, C)
        if M.row_scale_size:  # a BF16 number is the top half of its FP32 bits
            word = bits_of(tl.sum(row_scale)) >> 8 * (4 - M.row_scale_size)
            trailer |= place(word, at, P.trailer_start, M.row_scale_size, M.row_scale_size)
    byte = tl.arange(0, body.shape[1])[None, :]

    if owners_ptr is not None:
        slot = tl.arange(0, triton.next_power_of_2(M.top_k))
        id = tl.load(ids_ptr + token * M.top_k + slot, live & (slot < M.top_k), -1)
        owner = tl.load(owners_ptr + id, (id >= 0) & (id < P.num_experts), -1)
    for rank in range(P.ranks):
        base = out_ptr if peers_ptr is None else out_ptr + tl.multiple_of(tl.load(peers_ptr + rank), 16)
        base += (first_slot + rank * rank_stride + token) * P.slot_size
        tl.store(base + at, trailer.to(tl.uint8), at < P.slot_size)
        wanted = live
        if owners_ptr is not None:  # a rank always keeps its own tokens, for a shared expert
            wanted = live & ((rank == P.rank) | (tl.max((owner == rank).to(tl.int32)) > 0))
        tl.store(base + byte, body, wanted & (byte < (P.copied or M.quant_size)))
        if M.num_scales and not P.copied:
            block = tl.arange(0, scales.shape[1])[None, :]
            tl.store(base + M.scales_offset + block, scales, wanted & (block < M.num_scales))

    if ARENA is not None:
        for pair in range(M.top_k):
            row = tl.load(arena_rows_ptr + token * M.top_k + pair + one, live & (one == 0), -1)
            peer = tl.load(peers_ptr + tl.maximum(tl.sum(tl.where(slot == pair, owner, 0)), 0))
            store_scales(arena_ptr + tl.multiple_of(peer, 16), scales, row, row >= 0, ARENA)


def plan_send(format: TokenFormat, features: Features, slot_size: int, **where: object) -> Launch:
    spec, per_byte = format.spec, 2 if format.payload_size < format.hidden else 1
    # Wide enough that the zeros past the row fill the payload's padding, and the arena's.
    width = max(format.quant_size * per_byte, ScaleLayout("interleaved", format.num_scales).width * spec.block)
    coding = RowCoding(spec, torch.uint8, width, features)
    plan = SendPlan(format, coding, slot_size, **where)  # type: ignore[arg-type]
    return bind(_send_kernel, plan, num_warps=max(1, min(16, triton.next_power_of_2(format.hidden) // 1024)))


def pack_triton(
    format: TokenFormat, x: Tensor, topk_ids: Tensor, global_scale: Tensor | None, features: Features
) -> Tensor:
    messages = torch.empty(len(x), format.msg_size, dtype=torch.uint8, device=x.device)
    if len(x):
        inputs = aligned(x), global_scale, aligned(topk_ids), None, None
        plan_send(format, features, format.msg_size)(len(x), *inputs, messages, None, None, None, len(x), 0, 0)
    return messages
