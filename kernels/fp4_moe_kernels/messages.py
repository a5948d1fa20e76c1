"""`pack_messages` and `unpack_messages`: the checked entries to the PyTorch and Triton code for messages."""

import torch
from torch import Tensor

from fp4_moe_kernels.exchange.send import pack_triton
from fp4_moe_kernels.formats.message import TokenFormat, pack_torch, unpack_torch
from fp4_moe_kernels.formats.rows import Quantized, allocate_quantized
from fp4_moe_kernels.formats.spec import round_up
from fp4_moe_kernels.ops.receive import unpack_triton
from fp4_moe_kernels.quantizer import static_multiplier
from fp4_moe_kernels.target import launching_on, target_of, uses_triton


def pack_messages(
    format: TokenFormat,
    x: Tensor,
    topk_ids: Tensor,
    *,
    global_scale: float | Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """uint8 [tokens, msg_size]. x: BF16 or FP16 [tokens, hidden], or uint8 [tokens, token_size] if prequantized."""
    check_tokens(format, x, topk_ids)
    scale, target = static_multiplier(format.spec, global_scale, x.device), target_of(x.device, backend)
    if not uses_triton(backend, target):
        return pack_torch(format, x.detach(), topk_ids, scale)
    with launching_on(x.device):
        return pack_triton(format, x, topk_ids, scale, target.features)


def unpack_messages(
    format: TokenFormat,
    messages: Tensor,
    *,
    global_scale: float | Tensor | None = None,
    dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> Quantized:
    """Payload, scales in the format's layout, and row scales.

    A message holds neither the `dtype` of a `bf16` payload nor the `global_scale` of `nvfp4_static`, so those formats
    need what the sender used. `format.expert_ids` and `format.source_indices` read the trailer.
    """
    if messages.dtype != torch.uint8 or messages.shape[1:] != (format.msg_size,):
        raise ValueError(f"Expected uint8 [messages, {format.msg_size}], not {messages.dtype} {list(messages.shape)}.")
    if format.spec.element is None and dtype not in (torch.bfloat16, torch.float16):
        raise ValueError("A message does not say whether its tokens are BF16 or FP16. Give the sender's dtype.")
    if format.spec.row_scale == "static" and global_scale is None:
        raise ValueError("A message of nvfp4_static does not hold its global scale. Give the sender's global_scale.")
    dtype = dtype or torch.bfloat16
    scale = static_multiplier(format.spec, global_scale, messages.device)
    out = allocate_rows(
        format, len(messages), round_up(len(messages), format.layout.band), scale, dtype, messages.device
    )
    unpack_into(format, messages, out, None, uses_triton(backend, target_of(messages.device, backend)))
    return out


def check_tokens(format: TokenFormat, x: Tensor, topk_ids: Tensor) -> None:
    width, types = format.hidden, (torch.bfloat16, torch.float16)
    if format.prequantized:
        width, types = format.token_size, (torch.uint8, torch.uint8)
    if x.dtype not in types or x.shape[1:] != (width,):
        raise ValueError(f"Expected tokens as {types[0]} [tokens, {width}], not {x.dtype} {list(x.shape)}.")
    if topk_ids.dtype not in (torch.int32, torch.int64) or topk_ids.shape != (len(x), format.top_k):
        found = f"{topk_ids.dtype} {list(topk_ids.shape)}"
        raise ValueError(f"Expected topk_ids as int32 or int64 {[len(x), format.top_k]}, not {found}.")
    if topk_ids.device != x.device:
        raise ValueError(f"The tokens are on {x.device}, and their ids on {topk_ids.device}. Put both on one device.")


def allocate_rows(
    format: TokenFormat,
    rows: int,
    scale_rows: int,
    global_scale: Tensor | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Quantized:
    return allocate_quantized(format.spec, rows, format.hidden, format.layout, scale_rows, global_scale, device, dtype)


def unpack_into(format: TokenFormat, messages: Tensor, out: Quantized, places: Tensor | None, triton: bool) -> None:
    """`places` is as `unpack_triton` takes it."""
    if triton:
        with launching_on(messages.device):
            return unpack_triton(format, messages, out, places)
    rows = scale_rows = torch.arange(len(out.data), device=messages.device)
    if places is not None:
        rows = rows[places[:, 0] >= 0]
        messages, scale_rows = messages[places[rows, 0]], places[rows, 1]
    q = unpack_torch(format, messages, None, out.data.dtype)
    out.data[rows] = q.data
    if out.row_scales is not None and q.row_scales is not None:
        out.row_scales[rows] = q.row_scales
    if out.scales is not None and q.scales is not None:
        layout, flat = format.layout, out.scales.view(-1)
        flat.view(-1, layout.band * layout.width)[scale_rows // layout.band] = 0
        flat[layout.offsets_of_rows(scale_rows)[:, : layout.blocks]] = q.scales
