"""The message that carries one token between ranks, and its packing in plain PyTorch.

    payload | block scales, row scale | index on the sender | expert ids

Each of the four fields is padded to the alignment with zeros. Numbers are little-endian.
"""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fp4_moe_kernels.formats.layouts import ScaleLayout
from fp4_moe_kernels.formats.rows import Quantized, quantize_torch
from fp4_moe_kernels.formats.spec import Format, get_format, round_up

NO_EXPERT = 0xFFFF
_DEVICE_ALIGNMENT = 16  # on every GPU that the kernels support


@dataclass(frozen=True)
class TokenFormat:
    """All sizes and offsets are in bytes.

    format: an activation format; `nvfp4` is per-token. alignment: a power of two, or 0 for the device's.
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
        default = "even" if self.format == "mxfp4" and self.scale_layout != "interleaved" else None
        return get_format(self.format, self.scale_rule or default)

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
        """Without padding."""
        return self.hidden * (self.spec.element.bits if self.spec.element else 16) // 8

    @property
    def quant_size(self) -> int:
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
    def slot_size(self) -> int:
        """An exchange sends each message with its FP32 router weights behind it."""
        return self.msg_size + self.padded(4 * self.top_k)

    def padded(self, size: int) -> int:
        return round_up(size, self.alignment or _DEVICE_ALIGNMENT)

    def source_indices(self, messages: Tensor) -> Tensor:
        """int32 [messages]: each token's index on its sender."""
        return read_field(messages, self.src_info_offset, 1, torch.int32)[:, 0]

    def expert_ids(self, messages: Tensor) -> Tensor:
        """int32 [messages, top_k], with -1 for no expert."""
        ids = read_field(messages, self.topk_info_offset, self.top_k, torch.uint16).int()
        return ids.masked_fill_(ids == NO_EXPERT, -1)


class Messages(NamedTuple):
    """Tokens of a `dtype` model that have arrived in an exchange's slots, uint8 [tokens, slot_size]."""

    format: TokenFormat
    slots: Tensor
    dtype: torch.dtype


def read_field(messages: Tensor, offset: int, count: int, dtype: torch.dtype) -> Tensor:
    """A contiguous copy [messages, count] of one field."""
    field = messages[:, offset : offset + count * dtype.itemsize].clone(memory_format=torch.contiguous_format)
    return field.view(-1).view(dtype).view(len(messages), count)


def write_field(messages: Tensor, offset: int, values: Tensor) -> None:
    """`values` is [messages, count]."""
    size = values.shape[1] * values.itemsize
    messages[:, offset : offset + size] = values.contiguous().view(-1).view(torch.uint8).view(len(values), size)


def pack_torch(format: TokenFormat, x: Tensor, topk_ids: Tensor, global_scale: Tensor | None) -> Tensor:
    messages = torch.zeros(len(x), format.msg_size, dtype=torch.uint8, device=x.device)
    if format.prequantized or format.spec.element is None:
        write_field(messages, 0, x)
    else:
        q = quantize_torch(x, format.spec, global_scale)
        write_field(messages, 0, q.data)
        if q.scales is not None:
            write_field(messages, format.scales_offset, q.scales)
        if q.row_scales is not None:
            write_field(messages, format.scales_offset + format.num_scales, q.row_scales[:, None])
    write_field(messages, format.src_info_offset, torch.arange(len(x), dtype=torch.int32, device=x.device)[:, None])
    ids = topk_ids.masked_fill((topk_ids < 0) | (topk_ids > NO_EXPERT), NO_EXPERT)
    write_field(messages, format.topk_info_offset, ids.to(torch.uint16))
    return messages


def unpack_torch(format: TokenFormat, messages: Tensor, global_scale: Tensor | None, dtype: torch.dtype) -> Quantized:
    """With row-major scales. `dtype` is the 16-bit type of an unquantized payload."""
    data = read_field(messages, 0, format.payload_size, torch.uint8)
    scales = row_scales = None
    if format.num_scales:
        scales = read_field(messages, format.scales_offset, format.num_scales, torch.uint8)
    if format.spec.row_scale_type:
        row_scales = read_field(messages, format.scales_offset + format.num_scales, 1, format.spec.row_scale_type)[:, 0]
    return Quantized(format.spec, data if format.spec.element else data.view(dtype), scales, row_scales, global_scale)
