"""FP4 mixture-of-experts kernels. This package needs only PyTorch, Triton and Numba."""

from fp4_moe_kernels.activation import SWIGLU, SWIGLU_OAI, Activation
from fp4_moe_kernels.backends.selfcheck import Usage
from fp4_moe_kernels.deltas import Deltas
from fp4_moe_kernels.exchange import Exchange, Received
from fp4_moe_kernels.exchange.messages import pack_messages, unpack_messages
from fp4_moe_kernels.experts import Fp4Experts
from fp4_moe_kernels.formats.arena import ScaleArena
from fp4_moe_kernels.formats.layouts import (
    apply_mxfp8_scale,
    expand_block_scale,
    get_block_scale_offset,
    pad_expert_offsets,
    to_block_scale,
)
from fp4_moe_kernels.formats.message import TokenFormat
from fp4_moe_kernels.formats.rows import Quantized
from fp4_moe_kernels.formats.weights import ExpertWeights, Projection
from fp4_moe_kernels.gemm.tiles import Tile, Tiles
from fp4_moe_kernels.quantizer import quantize

__all__ = [
    "SWIGLU",
    "SWIGLU_OAI",
    "Activation",
    "Deltas",
    "Exchange",
    "ExpertWeights",
    "Fp4Experts",
    "Projection",
    "Quantized",
    "Received",
    "ScaleArena",
    "Tile",
    "Tiles",
    "TokenFormat",
    "Usage",
    "apply_mxfp8_scale",
    "expand_block_scale",
    "get_block_scale_offset",
    "pack_messages",
    "pad_expert_offsets",
    "quantize",
    "to_block_scale",
    "unpack_messages",
]
