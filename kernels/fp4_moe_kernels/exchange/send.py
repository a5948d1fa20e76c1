"""The sending kernel: it quantizes a token once, and writes it to a slot of every rank.

The slots may be local staging for a collective, or the peers' own memory. A rank that owns none of the token's
experts gets only the trailer, from which it sees that the token is not for it.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.formats import message
from fp4_moe_kernels.formats.layouts import ScaleLayout
from fp4_moe_kernels.formats.message import TokenFormat, Trailer
from fp4_moe_kernels.ops.launch import Launch, aligned, bind
from fp4_moe_kernels.ops.layouts import store_scales
from fp4_moe_kernels.ops.numerics import bits_of
from fp4_moe_kernels.ops.quantize import RowCoding, encode_rows, load_rows
from fp4_moe_kernels.target import Features

NO_EXPERT = tl.constexpr(message.NO_EXPERT)


@dataclass(frozen=True)
class Outgoing:
    """The tokens that a rank sends.

    x: BF16 or FP16 [tokens, hidden], or uint8 [tokens, token_size] if prequantized.
    topk_ids: integers [tokens, top_k].
    topk_weights: FP32 [tokens, top_k]; None for bare messages, which hold none.
    global_scale: an FP32 scalar for `nvfp4_static`, and otherwise None.
    """

    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor | None
    global_scale: Tensor | None


@dataclass(frozen=True)
class Destination:
    """For rank r, token t goes to slot `first_slot + r * rank_stride + t`, moved on by `peer_offsets[r]` bytes.

    slots: uint8. peer_offsets: int64 [ranks], or None for zeros.
    arena: this rank's scale arena, uint8. Each peer's lies `peer_offsets` past it.
    arena_rows: int32 [tokens, top_k], each pair's row in its owner's arena, or -1.
    """

    slots: Tensor
    first_slot: int = 0
    rank_stride: int = 0
    peer_offsets: Tensor | None = None
    arena: Tensor | None = None
    arena_rows: Tensor | None = None


@dataclass(frozen=True)
class SendPlan:
    message: TokenFormat
    trailer: Trailer
    coding: RowCoding
    num_ranks: int
    rank: int
    num_experts: int
    arena: ScaleLayout | None

    @property
    def top_k(self) -> int:
        return self.message.top_k

    @property
    def copied_size(self) -> int:
        """Bytes of each input row that pass through unchanged. If any do, no quantizer is compiled in."""
        if self.message.prequantized:
            return self.message.token_size
        if self.message.spec.element is None:
            return self.message.payload_size
        return 0

    @property
    def body_size(self) -> int:
        """Bytes at the start of a slot that are stored in one go."""
        return self.copied_size or self.message.quant_size

    @property
    def tail_offset(self) -> int:
        """From here on a slot is put together byte by byte: the row scale, the padding and the trailer."""
        return self.copied_size or self.message.scales_offset + self.message.num_scales


@triton.jit
def field_bytes(
    numbers: tl.tensor, offset: tl.tensor, START: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """What a field adds to the bytes at `offset` in a slot: 0 outside the field.

    The field is COUNT little-endian numbers of SIZE bytes, from byte START on. `numbers` holds each byte's number.
    """
    is_inside = (offset >= START) & (offset < START + COUNT * SIZE)
    shift = 8 * ((offset - START) & (SIZE - 1))
    return tl.where(is_inside, (numbers >> shift) & 0xFF, 0)


@triton.jit
def trailer_bytes(
    ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    token: tl.tensor,
    is_token: tl.tensor,
    offset: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """The bytes at `offset` in a slot, or 0 before the trailer. A small alignment may leave the fields anywhere."""
    TRAILER: tl.constexpr = PLAN.trailer
    choice = (offset - TRAILER.ids_offset) >> 1
    expert = tl.load(
        ids_ptr + token * PLAN.top_k + choice, mask=is_token & (choice >= 0) & (choice < PLAN.top_k), other=-1
    )
    expert = tl.where((expert >= 0) & (expert < NO_EXPERT), expert, NO_EXPERT).to(tl.int32)
    trailer = field_bytes(expert, offset, TRAILER.ids_offset, COUNT=PLAN.top_k, SIZE=2)
    if TRAILER.has_index:
        trailer |= field_bytes(token.to(tl.int32), offset, TRAILER.index_offset, COUNT=1, SIZE=4)
    if weights_ptr is not None:
        choice = (offset - TRAILER.weights_offset) >> 2
        is_weight = is_token & (choice >= 0) & (choice < PLAN.top_k)
        weight = tl.load(weights_ptr + token * PLAN.top_k + choice, mask=is_weight, other=0.0)
        trailer |= field_bytes(bits_of(weight), offset, TRAILER.weights_offset, COUNT=PLAN.top_k, SIZE=4)
    return trailer


@triton.jit
def load_owners(
    ids_ptr: tl.tensor, owners_ptr: tl.tensor, token: tl.tensor, is_token: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """int32 [top_k, rounded up to a power of two]: the rank that owns each of a token's choices, or -1."""
    choice = tl.arange(0, triton.next_power_of_2(PLAN.top_k))
    expert = tl.load(ids_ptr + token * PLAN.top_k + choice, mask=(choice < PLAN.top_k) & is_token, other=-1)
    return tl.load(owners_ptr + expert, mask=(expert >= 0) & (expert < PLAN.num_experts), other=-1)


@triton.jit(do_not_specialize=["num_tokens", "first_slot", "rank_stride"])
def _send_kernel(
    x_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    peer_offsets_ptr: tl.tensor,
    arena_ptr: tl.tensor,
    arena_rows_ptr: tl.tensor,
    num_tokens: tl.tensor,
    first_slot: tl.tensor,
    rank_stride: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """One program to a slot. A slot past the last token gets a trailer with no expert."""
    MESSAGE: tl.constexpr = PLAN.message
    TRAILER: tl.constexpr = PLAN.trailer
    CODING: tl.constexpr = PLAN.coding
    ARENA: tl.constexpr = PLAN.arena
    token = tl.program_id(0).to(tl.int64)
    is_token = token < num_tokens
    one_row = tl.arange(0, 1)  # added to a number, it makes the tile of one row that the shared functions take

    tail_offset = PLAN.tail_offset + tl.arange(0, triton.next_power_of_2(TRAILER.end - PLAN.tail_offset))
    tail = trailer_bytes(ids_ptr, weights_ptr, token, is_token, tail_offset, PLAN)
    if PLAN.copied_size:
        source = x_ptr.to(tl.pointer_type(tl.uint8)) + token * PLAN.copied_size
        byte = tl.arange(0, triton.next_power_of_2(PLAN.copied_size))[None, :]
        body = tl.load(source + byte, mask=is_token & (byte < PLAN.copied_size), other=0)
        if ARENA is not None:
            block = tl.arange(0, triton.next_power_of_2(ARENA.width))[None, :]
            scales = tl.load(
                source + MESSAGE.scales_offset + block, mask=is_token & (block < MESSAGE.num_scales), other=0
            )
    else:
        x = load_rows(x_ptr, token + one_row, token + one_row < num_tokens, MESSAGE.hidden, CODING)
        body, scales, row_scale = encode_rows(x, global_scale_ptr, CODING)
        if MESSAGE.row_scale_size:  # a BF16 number is the top half of its FP32 bits
            bits = bits_of(tl.sum(row_scale)) >> 8 * (4 - MESSAGE.row_scale_size)
            tail |= field_bytes(bits, tail_offset, PLAN.tail_offset, COUNT=1, SIZE=MESSAGE.row_scale_size)
    byte = tl.arange(0, body.shape[1])[None, :]

    if owners_ptr is not None:
        owners = load_owners(ids_ptr, owners_ptr, token, is_token, PLAN)
    for rank in range(PLAN.num_ranks):
        slot_ptr = slots_ptr + (first_slot + rank * rank_stride + token) * TRAILER.end
        if peer_offsets_ptr is not None:
            slot_ptr += tl.multiple_of(tl.load(peer_offsets_ptr + rank), 16)
        tl.store(slot_ptr + tail_offset, tail.to(tl.uint8), mask=tail_offset < TRAILER.end)
        is_wanted = is_token
        if owners_ptr is not None:  # a rank always keeps its own tokens, for a shared expert
            is_wanted = is_token & ((rank == PLAN.rank) | (tl.max((owners == rank).to(tl.int32)) > 0))
        tl.store(slot_ptr + byte, body, mask=is_wanted & (byte < PLAN.body_size))
        if MESSAGE.num_scales and not PLAN.copied_size:
            block = tl.arange(0, scales.shape[1])[None, :]
            tl.store(slot_ptr + MESSAGE.scales_offset + block, scales, mask=is_wanted & (block < MESSAGE.num_scales))

    if ARENA is not None:
        for choice in range(PLAN.top_k):
            row = tl.load(
                arena_rows_ptr + token * PLAN.top_k + choice + one_row, mask=is_token & (one_row == 0), other=-1
            )
            owner = tl.sum(tl.where(tl.arange(0, owners.shape[0]) == choice, owners, 0))
            peer_offset = tl.load(peer_offsets_ptr + tl.maximum(owner, 0))
            store_scales(arena_ptr + tl.multiple_of(peer_offset, 16), scales, row, row >= 0, ARENA)


def plan_send(
    format: TokenFormat,
    trailer: Trailer,
    features: Features,
    *,
    num_ranks: int = 1,
    rank: int = 0,
    num_experts: int = 0,
    arena: ScaleLayout | None = None,
) -> Launch:
    """trailer: the format's `message_trailer` or `slot_trailer`. arena: the layout of the scale arena, if any."""
    values_per_byte = 2 if format.payload_size < format.hidden else 1
    # Wide enough that the zeros past the row fill the payload's padding, and the arena's.
    arena_width = ScaleLayout("interleaved", format.num_scales).width * format.group_size
    width = max(format.quant_size * values_per_byte, arena_width)
    plan = SendPlan(
        message=format,
        trailer=trailer,
        coding=RowCoding(format.spec, torch.uint8, width, features),
        num_ranks=num_ranks,
        rank=rank,
        num_experts=num_experts,
        arena=arena,
    )
    warps = max(1, min(16, triton.next_power_of_2(format.hidden) // 1024))  # 32 values to a thread
    return bind(_send_kernel, plan, num_warps=warps)


def send(
    launch: Launch, tokens: Outgoing, num_slots: int, destination: Destination, owners: Tensor | None = None
) -> None:
    """Fill `num_slots` slots for each rank, with a launch from `plan_send`.

    owners: int32 [experts], the rank that holds each. Without it, every rank gets every payload.
    """
    if not num_slots:
        return
    launch(
        num_slots,
        aligned(tokens.x),
        tokens.global_scale,
        aligned(tokens.topk_ids),
        None if tokens.topk_weights is None else aligned(tokens.topk_weights),
        owners,
        destination.slots,
        destination.peer_offsets,
        destination.arena,
        destination.arena_rows,
        len(tokens.x),
        destination.first_slot,
        destination.rank_stride,
    )


def pack_triton(
    format: TokenFormat, x: Tensor, topk_ids: Tensor, global_scale: Tensor | None, features: Features
) -> Tensor:
    """uint8 [tokens, msg_size]: the twin of `pack_torch`."""
    messages = torch.empty(len(x), format.msg_size, dtype=torch.uint8, device=x.device)
    tokens = Outgoing(x, topk_ids, topk_weights=None, global_scale=global_scale)
    send(plan_send(format, format.message_trailer, features), tokens, len(x), Destination(messages))
    return messages
