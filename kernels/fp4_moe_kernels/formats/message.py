"""The message that carries one token between ranks, and its packing in plain PyTorch.

    payload | block scales, row scale | index on the sender | expert ids

Each of the four fields is padded to the alignment with zeros. Numbers are little-endian. The last two
fields are the *trailer*. In an exchange a message lies in a *slot*, whose trailer also holds the router's weights.
"""

from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp4_moe_kernels.formats.layouts import ScaleLayout
from fp4_moe_kernels.formats.rows import Quantized, quantize_torch
from fp4_moe_kernels.formats.spec import Format, get_format, round_up

NO_EXPERT = 0xFFFF
_DEVICE_ALIGNMENT = 16  # on every GPU that the kernels support


@dataclass(frozen=True)
class Trailer:
    """Where the fields behind a token's values lie, in bytes from the start of its message or slot.

    index_offset: of the token's int32 index on its sender, or None if that is left out.
    ids_offset: of its uint16 expert ids.
    weights_offset: of its FP32 router weights, or None if those are left out.
    end: the size of the whole message or slot.
    """

    index_offset: int | None
    ids_offset: int
    weights_offset: int | None
    end: int

    @property
    def has_index(self) -> bool:
        return self.index_offset is not None


@dataclass(frozen=True)
class TokenFormat:
    """The sizes and offsets, in bytes, of the messages of tokens that have `hidden` values and `top_k` experts.

    format: an activation format; `nvfp4` is per-token.
    alignment: a power of two, or 0 for the device's.
    scale_rule: for MXFP4 it defaults to `even`, or to `rceil` with the interleaved layout.
    prequantized: tokens arrive as uint8 rows of `token_size`, already laid out, and pass through as they are.
    scale_layout: how a receiver lays out the scales: `rows`, `interleaved` or `cdna4`.
    """

    format: str
    hidden: int
    top_k: int
    alignment: int = 0
    _: KW_ONLY
    scale_rule: str | None = None
    prequantized: bool = False
    scale_layout: str = "rows"

    def __post_init__(self) -> None:
        block = self.spec.block
        if self.hidden <= 0 or self.top_k <= 0 or self.hidden % (block or 1):
            raise ValueError(
                f"{self.format} needs a positive top_k, and a hidden size that is a positive multiple of "
                f"{block or 1}; they are {self.top_k} and {self.hidden}."
            )
        if self.alignment < 0 or self.alignment & (self.alignment - 1):
            raise ValueError(f"alignment must be 0 or a power of two, not {self.alignment}.")
        self.spec.require_layout(self.scale_layout)

    @classmethod
    def of(cls, format: Format, hidden: int, top_k: int) -> "TokenFormat":
        return cls(format.name, hidden, top_k, scale_rule=format.scale_rule or None)

    @cached_property
    def spec(self) -> Format:
        if not self.scale_rule and self.format == "mxfp4" and self.scale_layout != "interleaved":
            return get_format(self.format, "even")
        return get_format(self.format, self.scale_rule)

    @property
    def group_size(self) -> int:
        """Elements to a block scale; 0 if there are none."""
        return self.spec.block

    @property
    def num_scales(self) -> int:
        return self.hidden // self.group_size if self.group_size else 0

    @property
    def layout(self) -> ScaleLayout:
        return ScaleLayout(self.scale_layout, self.num_scales)

    @property
    def row_scale_size(self) -> int:
        return self.spec.row_scale_type.itemsize if self.spec.row_scale_type else 0

    @property
    def payload_size(self) -> int:
        """The token's codes, or its 16-bit values, without padding."""
        return self.hidden * (self.spec.element.bits if self.spec.element else 16) // 8

    @property
    def quant_size(self) -> int:
        """The payload with its padding."""
        return self.padded(self.payload_size)

    @property
    def fp4_quant_size(self) -> int:
        return self.padded(self.hidden // 2)

    @property
    def scales_offset(self) -> int:
        return self.quant_size

    @property
    def scales_size(self) -> int:
        return self.padded(self.num_scales + self.row_scale_size)

    @property
    def global_scale_offset(self) -> int | None:
        """Of the row scale, right behind the block scales; None if the format sends none."""
        return self.scales_offset + self.num_scales if self.row_scale_size else None

    @property
    def token_size(self) -> int:
        """All that lies before the trailer."""
        return self.quant_size + self.scales_size

    @property
    def src_info_offset(self) -> int:
        return self.token_size

    @property
    def topk_info_offset(self) -> int:
        return self.token_size + self.padded(4)

    @cached_property
    def msg_size(self) -> int:
        return self.topk_info_offset + self.padded(2 * self.top_k)

    @cached_property
    def message_trailer(self) -> Trailer:
        return Trailer(
            index_offset=self.src_info_offset, ids_offset=self.topk_info_offset, weights_offset=None, end=self.msg_size
        )

    @cached_property
    def slot_trailer(self) -> Trailer:
        """A quantized token's slot is its whole message, and then the router weights.

        A 16-bit token has no bytes to spare: an all-gather sends it with 8 more for each choice, and its slot must
        be no larger. So the index, which a slot's place implies, is left out, and so is padding beyond that size.
        """
        weights_size = 4 * self.top_k
        if self.spec.element is not None:
            end = self.msg_size + self.padded(weights_size)
            return replace(self.message_trailer, weights_offset=self.msg_size, end=end)
        size = min(self.padded(weights_size + 2 * self.top_k), 8 * self.top_k)
        return Trailer(
            index_offset=None,
            ids_offset=self.token_size + weights_size,
            weights_offset=self.token_size,
            end=self.token_size + size,
        )

    @cached_property
    def slot_size(self) -> int:
        return self.slot_trailer.end

    def padded(self, size: int) -> int:
        return round_up(size, self.alignment or _DEVICE_ALIGNMENT)

    def source_indices(self, messages: Tensor) -> Tensor:
        """int32 [messages]: each token's index on its sender."""
        return read_field(messages, self.src_info_offset, 1, torch.int32)[:, 0]

    def expert_ids(self, messages: Tensor) -> Tensor:
        """int32 [messages, top_k], with -1 for no expert."""
        return read_expert_ids(messages, self.topk_info_offset, self.top_k)


class Messages(NamedTuple):
    """Tokens that have arrived through an exchange, already quantized.

    slots: uint8 [tokens, slot_size].
    dtype: the 16-bit type that the tokens had on their senders.
    """

    format: TokenFormat
    slots: Tensor
    dtype: torch.dtype


def read_field(messages: Tensor, offset: int, count: int, dtype: torch.dtype) -> Tensor:
    """A contiguous copy [messages, count] of one field."""
    field = messages[:, offset : offset + count * dtype.itemsize].clone(memory_format=torch.contiguous_format)
    return field.view(-1).view(dtype).view(len(messages), count)


def read_expert_ids(messages: Tensor, offset: int, top_k: int) -> Tensor:
    """int32 [messages, top_k], with -1 for no expert."""
    ids = read_field(messages, offset, top_k, torch.uint16).int()
    return ids.masked_fill_(ids == NO_EXPERT, -1)


def write_field(messages: Tensor, offset: int, values: Tensor) -> None:
    """Write the bytes of `values` [messages, count] into each message, from `offset` on."""
    size = values.shape[1] * values.itemsize
    messages[:, offset : offset + size] = values.contiguous().view(-1).view(torch.uint8).view(len(values), size)


def pack_torch(format: TokenFormat, x: Tensor, topk_ids: Tensor, global_scale: Tensor | None) -> Tensor:
    """uint8 [tokens, msg_size]. x and topk_ids are as `pack_messages` takes them."""
    return _pack(format, format.message_trailer, x, topk_ids, global_scale, count=len(x))


def pack_slots_torch(
    format: TokenFormat, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, global_scale: Tensor | None, num_slots: int
) -> Tensor:
    """uint8 [num_slots, slot_size]. Slots past the last token name no expert. topk_weights: FP32 [tokens, top_k]."""
    trailer = format.slot_trailer
    assert trailer.weights_offset is not None
    slots = _pack(format, trailer, x, topk_ids, global_scale, num_slots)
    write_field(slots[: len(x)], trailer.weights_offset, topk_weights)
    return slots


def _pack(
    format: TokenFormat, trailer: Trailer, x: Tensor, topk_ids: Tensor, global_scale: Tensor | None, count: int
) -> Tensor:
    packed = torch.zeros(count, trailer.end, dtype=torch.uint8, device=x.device)
    tokens = packed[: len(x)]
    if format.prequantized or format.spec.element is None:
        write_field(tokens, 0, x)
    else:
        rows = quantize_torch(x, format.spec, global_scale)
        write_field(tokens, 0, rows.data)
        if rows.scales is not None:
            write_field(tokens, format.scales_offset, rows.scales)
        if rows.row_scales is not None:
            write_field(tokens, format.scales_offset + format.num_scales, rows.row_scales[:, None])
    if trailer.index_offset is not None:
        write_field(packed, trailer.index_offset, torch.arange(count, dtype=torch.int32, device=x.device)[:, None])
    ids = pad(topk_ids, (0, 0, 0, count - len(x)), value=-1)
    ids = ids.masked_fill((ids < 0) | (ids > NO_EXPERT), NO_EXPERT)
    write_field(packed, trailer.ids_offset, ids.to(torch.uint16))
    return packed


def unpack_torch(format: TokenFormat, messages: Tensor, global_scale: Tensor | None, dtype: torch.dtype) -> Quantized:
    """The tokens in messages or slots, with row-major scales. `dtype` is the 16-bit type of an unquantized payload."""
    data = read_field(messages, 0, format.payload_size, torch.uint8)
    if format.spec.element is None:
        data = data.view(dtype)
    scales = row_scales = None
    if format.num_scales:
        scales = read_field(messages, format.scales_offset, format.num_scales, torch.uint8)
    if format.spec.row_scale_type:
        row_scales = read_field(messages, format.scales_offset + format.num_scales, 1, format.spec.row_scale_type)[:, 0]
    return Quantized(format.spec, data, scales, row_scales, global_scale)
