import struct
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4_moe_kernels import (
    Fp4Experts,
    ScaleArena,
    TokenFormat,
    get_block_scale_offset,
    pack_messages,
    quantize,
    unpack_messages,
)
from fp4_moe_kernels.exchange.received import sort_by_group, unpack_groups
from fp4_moe_kernels.exchange.send import Destination, Outgoing, plan_send, send
from fp4_moe_kernels.exchange.transport import Inbox
from fp4_moe_kernels.formats.message import Messages, pack_slots_torch
from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_kernels.target import target_of
from support.cases import assert_same_bytes, make_batch, make_weights, poisoned_memory, vectors

LAYOUT = vectors("layout")
VECTOR_FIELDS = (
    "quant_size",
    "scales_size",
    "token_size",
    "scales_offset",
    "global_scale_offset",
    "src_info_offset",
    "topk_info_offset",
    "msg_size",
)
BACKENDS = pytest.mark.parametrize("backend", ["torch", "triton"])


def tokens(format, count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, format.hidden, generator=generator).bfloat16()
    return x, torch.randint(-1, 700, (count, format.top_k), generator=generator, dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "key"), [("nvfp4_static", "nvfp4"), ("nvfp4", "nvfp4_dynamic"), ("mxfp4",) * 2, ("mxfp8",) * 2]
)
def test_sizes_and_offsets_equal_the_vectors(name, key):
    for parameters, want in zip(LAYOUT["message.params"].tolist(), LAYOUT[f"message.{key}"].tolist(), strict=True):
        format = TokenFormat(name, *parameters)
        assert [getattr(format, field) or -1 for field in VECTOR_FIELDS] == want


def test_sizes_that_the_vectors_lack():
    assert [TokenFormat(name, 7168, 8).msg_size for name in ("nvfp4", "bf16", "fp8")] == [4080, 14368, 7216]
    assert TokenFormat("fp8", 7168, 8).global_scale_offset == 7168
    assert TokenFormat("mxfp8", 7168, 8).fp4_quant_size == 3584
    rules = [TokenFormat("mxfp4", 32, 1, scale_layout=layout).spec.scale_rule for layout in ("rows", "interleaved")]
    assert rules == ["even", "rceil"]


@BACKENDS
def test_one_message_byte_by_byte(device, backend):
    x = torch.zeros(2, 48, dtype=torch.bfloat16, device=device)
    x[1, :2] = torch.tensor([2688.0, -1344.0])
    x[1, 47] = 6
    ids = torch.tensor([[0, 1], [513, -1]], device=device)
    with poisoned_memory():
        message = pack_messages(TokenFormat("nvfp4", 48, 2), x, ids, backend=backend)[1]
    payload = bytes([0xD7, *[0] * 22, 0x70])
    scales = bytes([0x7E, 0, 0x38, 0x80, 0x3F])
    fields = [payload.ljust(32, b"\0"), scales, struct.pack("<i", 1), struct.pack("<HH", 513, 0xFFFF)]
    assert bytes(message.tolist()) == b"".join(field.ljust(16, b"\0") for field in fields)


@st.composite
def formats(draw):
    spec = draw(st.sampled_from(list(FORMATS.values())))
    sizes = (spec.block or 8) * draw(st.integers(1, 11)), draw(st.integers(1, 9))
    alignment = draw(st.sampled_from([0, 1, 4, 128]))
    return TokenFormat(spec.name, *sizes, alignment, scale_layout=draw(st.sampled_from(spec.layouts)))


@settings(max_examples=60)
@given(format=formats(), count=st.integers(0, 4), seed=st.integers(0, 99))
def test_round_trips_on_poisoned_memory(device, format, count, seed):
    x, ids = tokens(format, count, seed)
    x[1:2, 3] = torch.nan
    scale = 3.0 if format.format == "nvfp4_static" else None
    messages = pack_messages(format, x, ids, global_scale=scale)
    assert torch.equal(format.expert_ids(messages), ids)
    assert format.source_indices(messages).tolist() == list(range(count))
    with poisoned_memory():
        packed = pack_messages(format, x.to(device), ids.to(device), global_scale=scale, backend="triton")
        unpacked = [
            unpack_messages(format, packed, global_scale=scale, dtype=x.dtype, backend=name)
            for name in ("torch", "triton")
        ]
    assert torch.equal(packed.cpu(), messages)
    assert_same_bytes(*unpacked)
    if format.format == "bf16":
        assert torch.equal(unpacked[0].data.cpu().view(torch.int16), x.view(torch.int16))
    else:
        options = {"global_scale": scale, "scale_rule": format.spec.scale_rule or None, "layout": format.scale_layout}
        assert_same_bytes(unpacked[0], quantize(x, format.format, **options))


@BACKENDS
@given(format=formats())
def test_prequantized_rows_pass_through_unchanged(device, backend, format):
    format = replace(format, prequantized=True)
    rows = torch.randint(256, (3, format.token_size), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    _, ids = tokens(format, 3)
    messages = pack_messages(format, rows.to(device), ids.to(device), backend=backend).cpu()
    assert torch.equal(messages[:, : format.token_size], rows)
    assert torch.equal(format.expert_ids(messages), ids)


@given(format=formats(), count=st.integers(0, 3), spare=st.integers(0, 2))
def test_a_slot_holds_the_token_its_ids_and_its_weights(device, format, count, spare):
    x, ids = tokens(format, count)
    weights = torch.randn(ids.shape, generator=torch.Generator().manual_seed(0))
    scale = torch.tensor(3.0) if format.format == "nvfp4_static" else None
    slots = pack_slots_torch(format, x, ids, weights, scale, count + spare)
    inbox = Inbox.of(format, slots, [count + spare])
    assert torch.equal(inbox.topk_ids[:count], ids)
    assert inbox.topk_ids[count:].eq(-1).all()
    assert torch.equal(inbox.topk_weights[:count], weights)
    shared = format.token_size if format.format == "bf16" else format.msg_size
    assert torch.equal(slots[:count, :shared], pack_messages(format, x, ids, global_scale=scale)[:, :shared])

    written = torch.full_like(slots, 0xAA, device=device)
    outgoing = Outgoing(x.to(device), ids.to(device), weights.to(device), scale and scale.to(device))
    send(
        plan_send(format, format.slot_trailer, target_of(device).features),
        outgoing,
        count + spare,
        Destination(written),
    )
    assert torch.equal(written[:count].cpu(), slots[:count])
    assert torch.equal(written[:, format.token_size :].cpu(), slots[:, format.token_size :])


@pytest.mark.parametrize("name", FORMATS)
def test_no_slot_is_larger_than_what_an_all_gather_sends(name):
    """That is the 16-bit row, and an int32 id and an FP32 weight for each choice."""
    for hidden in (64, 2880, 7168):
        for top_k in range(1, 33):
            assert TokenFormat(name, hidden, top_k).slot_size <= 2 * hidden + 8 * top_k


def test_experts_take_messages_and_check_them():
    weights = make_weights()
    experts = Fp4Experts(weights, "nvfp4", backend="torch")
    x, topk_weights, ids = make_batch(weights, 3)
    format = experts.token_format(top_k=2)
    slots = pack_slots_torch(format, x, ids, topk_weights, global_scale=None, num_slots=3)
    messages = Messages(format, slots, x.dtype)
    assert torch.equal(experts(messages, topk_weights, ids), experts(x, topk_weights, ids))
    assert experts(messages._replace(slots=slots[:0]), topk_weights[:0], ids[:0]).shape == (0, weights.hidden)
    for change, complaint in (
        ({"format": replace(format, format="mxfp4", scale_rule=None)}, "cannot read"),
        ({"format": replace(format, hidden=64)}, "cannot read"),
        ({"slots": slots[:2]}, "Expected x"),
        ({"slots": slots[:, : format.msg_size]}, "Expected x"),
        ({"slots": slots.char()}, "uint8"),
        ({"dtype": torch.float32}, "bfloat16 or float16"),
    ):
        with pytest.raises(ValueError, match=complaint):
            experts(messages._replace(**change), topk_weights, ids)


def received(format, scales, groups, rows_per_group, device, backend):
    """Messages that carry these scales, unpacked into these groups."""
    rows = torch.zeros(len(scales), format.token_size, dtype=torch.uint8)
    rows[:, format.scales_offset : format.scales_offset + scales.shape[1]] = scales
    inbox = pack_messages(format, rows, groups[:, None]).to(device)
    zeros = torch.zeros(len(scales), dtype=torch.int32, device=device)
    grouping = sort_by_group(
        groups[:, None].to(device), zeros, num_groups=int(groups.max()) + 2, num_senders=1, num_rows=len(scales)
    )
    with poisoned_memory():
        return unpack_groups(
            format,
            inbox,
            grouping,
            token_of_slot=zeros,
            rows_per_group=rows_per_group,
            arena=None,
            global_scale=None,
            dtype=torch.bfloat16,
            use_triton=backend == "triton",
        )


@BACKENDS
def test_each_expert_starts_a_fresh_tile_and_later_tiles_are_untouched(device, backend):
    format = TokenFormat("mxfp4", 6 * 32, 1, prequantized=True, scale_layout="interleaved")
    offsets = LAYOUT["grouped.row_offsets"]
    want = LAYOUT["grouped.flat"]
    got = received(format, LAYOUT["grouped.scales"], torch.repeat_interleave(offsets.diff()), 0, device, backend)
    assert got.row_offsets.tolist() == offsets.tolist()
    assert torch.equal(got.rows.scales[: len(want)].cpu(), want)
    assert got.rows.scales[len(want) :].eq(255).all()
    assert torch.equal(got.group(3).scales.cpu(), LAYOUT["grouped.scales"][130:258])


@BACKENDS
def test_the_receiver_preshuffles_for_cdna4(device, backend):
    format = TokenFormat("mxfp4", 24 * 32, 1, prequantized=True, scale_layout="cdna4")
    scales = LAYOUT["preshuffle.scales"].flatten(0, 1)
    want = LAYOUT["preshuffle.flat"].flatten()
    groups = torch.arange(3).repeat_interleave(96)
    assert torch.equal(received(format, scales, groups, 96, device, backend).rows.scales[: len(want)].cpu(), want)
    bands = received(format, scales[:5], groups[:5], 96, device, backend).rows.scales.view(-1, 32 * 24).cpu()
    assert torch.equal(bands[0], format.layout.arrange(scales[:5]))
    assert bands[1:].eq(255).all()


def test_the_arena_lies_behind_the_messages():
    format = TokenFormat("nvfp4", 6 * 16, 1)
    messages = pack_messages(format, *tokens(format, 2))
    arena = ScaleArena(format, num_experts=2, rows_per_expert=256, message_capacity=10)
    allocation = torch.full((arena.offset + arena.size,), 0xAA, dtype=torch.uint8)
    want = allocation.clone()
    places = (torch.tensor([1, 0]), torch.tensor([130, 3]))
    replace(arena, message_capacity=0).scatter_row_scales(allocation, messages, *places)
    assert torch.equal(allocation, want)
    for message, row in zip(messages, (256 + 130, 3), strict=True):
        for block in range(8):
            at = 10 * format.msg_size + get_block_scale_offset((row, block), (512, 128), "nvfp4", axis=-1)
            want[at] = message[format.scales_offset + block] if block < 6 else 0
    arena.scatter_row_scales(allocation, messages, *places)
    assert torch.equal(allocation, want)
    with pytest.raises(ValueError, match="256 rows"):
        arena.scatter_row_scales(allocation, messages, places[0], places[1] + 200)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("mxfp4", 48, 2), {}, "multiple of 32"),
        (("nvfp4", 48, 0), {}, "positive top_k"),
        (("nvfp4", 48, 2, 24), {}, "power of two"),
        (("nvfp4", 48, 2), {"scale_layout": "cdna4"}, "rows, interleaved"),
        (("fp8", 48, 2), {"scale_rule": "floor"}, "no block scales"),
    ],
)
def test_bad_formats_are_explained(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        TokenFormat(*arguments, **options)


@pytest.mark.parametrize(("name", "lacking"), [("bf16", "dtype"), ("nvfp4_static", "global_scale")])
def test_what_a_message_does_not_hold_is_not_guessed(name, lacking):
    format = TokenFormat(name, hidden=32, top_k=1)
    x = torch.full((1, 32), 1.5, dtype=torch.float16)
    scale = {"global_scale": 8.0} if name == "nvfp4_static" else {}
    messages = pack_messages(format, x, torch.zeros(1, 1, dtype=torch.int32), **scale)
    with pytest.raises(ValueError, match=f"Give the sender's {lacking}"):
        unpack_messages(format, messages)
    assert torch.equal(unpack_messages(format, messages, dtype=x.dtype, **scale).dequantize(), x.float())
