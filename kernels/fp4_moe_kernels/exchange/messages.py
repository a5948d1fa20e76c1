"""`pack_messages` and `unpack_messages`: the checked entries to the PyTorch and Triton code for messages."""

import torch
from torch import Tensor

from fp4_moe_kernels.exchange.send import pack_triton
from fp4_moe_kernels.exchange.unpack import allocate_rows, unpack_into
from fp4_moe_kernels.formats.message import TokenFormat, pack_torch
from fp4_moe_kernels.formats.rows import Quantized
from fp4_moe_kernels.formats.spec import round_up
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
    """One message for each token, as uint8 [tokens, msg_size].

    x: BF16 or FP16 [tokens, hidden], or uint8 [tokens, token_size] if prequantized.
    topk_ids: int32 or int64 [tokens, top_k].
    """
    check_tokens(format, x, topk_ids)
    scale = static_multiplier(format.spec, global_scale, x.device)
    target = target_of(x.device, backend)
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
    """uint8 [messages, msg_size] to their payload, block scales in the format's layout, and row scales.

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
    scale_rows = round_up(len(messages), format.layout.band)
    out = allocate_rows(format, len(messages), scale_rows, scale, dtype, messages.device)
    use_triton = uses_triton(backend, target_of(messages.device, backend))
    unpack_into(format, messages, out, row_map=None, use_triton=use_triton)
    return out


def check_tokens(format: TokenFormat, x: Tensor, topk_ids: Tensor) -> None:
    """Raise unless x and topk_ids are as `pack_messages` takes them."""
    width = format.token_size if format.prequantized else format.hidden
    types = [torch.uint8] if format.prequantized else [torch.bfloat16, torch.float16]
    if x.dtype not in types or x.shape[1:] != (width,):
        raise ValueError(f"Expected tokens as {types[0]} [tokens, {width}], not {x.dtype} {list(x.shape)}.")
    if topk_ids.dtype not in (torch.int32, torch.int64) or topk_ids.shape != (len(x), format.top_k):
        found = f"{topk_ids.dtype} {list(topk_ids.shape)}"
        raise ValueError(f"Expected topk_ids as int32 or int64 {[len(x), format.top_k]}, not {found}.")
    if topk_ids.device != x.device:
        raise ValueError(f"The tokens are on {x.device}, and their ids on {topk_ids.device}. Put both on one device.")
