"""Hopper's weight encoding, and the PTX that unpacks it in registers. Each half mirrors the other.

Weights are the tensor core's register operand, so decoded weights never pass through shared memory.
The bits of eight codes are rearranged within their 32-bit word so that a value costs one or two
instructions. Activations are stored in a permuted K order, so that each thread owns whole scale blocks.
"""

from collections import defaultdict
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.formats.codes import E4M3
from fp4_moe_kernels.formats.spec import Format
from fp4_moe_kernels.formats.window import ScaleWindow
from fp4_moe_kernels.gemm.base import ALIGNMENT, to_panels


def k_order(k: int, run: int) -> Tensor:
    """Which column stands at each place of an activation row, with `run` values to a register."""
    return torch.arange(k, device="cpu").view(-1, 4, ALIGNMENT // 4 // run, run).transpose(1, 2).flatten()


def _fp8_place(code: int, bit: int) -> int:
    """Magnitudes stay put, to index a table. Signs go to where a shift by 4, or none, tops their byte."""
    if bit < 3:
        return 4 * code + bit
    return 8 * code + 3 if code < 4 else 8 * (code - 4) + 7


def _bf16_place(code: int, bit: int) -> int:
    """Three pairs of codes reach BF16's bits 15 and 8..6 by a shift; the fourth fills the gaps."""
    pair, half = code // 2, 16 * (code % 2)
    return half + ((6, 7, 8, 15)[bit] - 3 * pair if pair < 3 else (10, 11, 13, 14)[bit])


def _move_bits(codes: Tensor, place: Callable[[int, int], int]) -> Tensor:
    masks: dict[int, int] = defaultdict(int)  # of the bits that arrive by each shift
    for source in range(32):
        destination = place(*divmod(source, 4))
        masks[destination - source] |= 1 << destination
    words = codes.view(torch.int32)
    moved = torch.zeros_like(words)
    for shift, mask in masks.items():
        shifted = words << shift if shift >= 0 else words >> -shift
        moved |= shifted.bitwise_and_(mask - (mask >> 31 << 32))
    return moved.view(torch.uint8)


def encode_weights(codes: Tensor, scales: Tensor, format: Format, window: ScaleWindow) -> tuple[Tensor, Tensor, Tensor]:
    k = 2 * codes.shape[2]
    codes, scales, units = window.fit(codes, scales, format)
    if window.rounding:
        values = window.decode(scales)
        scales = E4M3.encode(values * 0.5) + E4M3.encode(values * 0.75) - 4
    words = _move_bits(codes, _fp8_place if window.rounding else _bf16_place)
    return to_panels(words, k), to_panels(scales, k), units


# Packed inline assembly receives a thread's adjacent registers. Packing more values than lie side by side
# in the operand (two for BF16, four for FP8) scrambles them silently.


@triton.jit
def weights_to_fp8(w: tl.tensor, s: tl.tensor, BN: tl.constexpr, G: tl.constexpr) -> tl.tensor:
    """Each block's eight magnitudes, times its scale, form an E4M3 table that PRMT indexes.

    s >> 1 is the E4M3 byte of scale / 2, and ((s + 1) >> 1) + 4 that of scale * 3/4, rounded. Each
    doubling adds 8. The shift leaves rubbish in the sign bits, which the codes' signs replace.
    """
    lo, hi = s * 0x00808080 + 0x0C880000, (s * 0x01010101 + 0x39302920) >> 1
    lo = tl.broadcast_to(lo[:, :, None], (BN, 128 // G, G // 2)).reshape(BN, 64)
    hi = tl.broadcast_to(hi[:, :, None], (BN, 128 // G, G // 2)).reshape(BN, 64)
    first, second = tl.inline_asm_elementwise(
        """{
        .reg .b32 m, n, a, b, t;
        and.b32 m, $2, 0x77777777; shr.u32 n, m, 16; shl.b32 t, $2, 4;
        prmt.b32 a, $3, $7, m; prmt.b32 b, $3, $7, n;
        lop3.b32 $0, t, 0x80808080, a, 0xE2; lop3.b32 $1, $2, 0x80808080, b, 0xE2;
        }""",
        "=&r,=&r,r,r,r,r,r,r,r,r,r", [w, lo, hi], (tl.float8e4nv, tl.float8e4nv), is_pure=True, pack=4,
    )  # fmt: skip
    v = tl.join(first, second).reshape(BN, 4, 4, 4, 2)  # lane, word, element, half
    return v.permute(0, 2, 4, 1, 3).reshape(BN, 128)


@triton.jit
def weights_to_bf16(w: tl.tensor, s: tl.tensor, BN: tl.constexpr, G: tl.constexpr) -> tl.tensor:
    """Masked into a BF16, a code reads as its value times 2^-126; one multiply makes it exact.

    s is a byte of `WIDE_WINDOW`, and s2 holds that scale times 2^126 twice.
    """
    s2 = s * 0x00100010 + 0x6F806F80
    s2 = tl.broadcast_to(s2[:, :, None], (BN, 128 // G, G // 4)).reshape(BN, 32)
    a, b, c, d = tl.inline_asm_elementwise(
        """{
        .reg .b32 a, b, c, d, t;
        and.b32 a, $4, 0x81C081C0;
        shl.b32 b, $4, 3; and.b32 b, b, 0x81C081C0;
        shl.b32 c, $4, 6; and.b32 c, c, 0x81C081C0;
        shl.b32 d, $4, 1; and.b32 d, d, 0x80008000;
        shr.u32 t, $4, 5; lop3.b32 d, t, 0x01000100, d, 0xEA;
        shr.u32 t, $4, 4; lop3.b32 d, t, 0x00C000C0, d, 0xEA;
        mul.bf16x2 $0, a, $5; mul.bf16x2 $1, b, $5; mul.bf16x2 $2, c, $5; mul.bf16x2 $3, d, $5;
        }""",
        "=&r,=&r,=&r,=&r,r,r,r", [w, s2], (tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16),
        is_pure=True, pack=2,
    )  # fmt: skip
    v = tl.join(tl.join(a, c), tl.join(b, d)).reshape(BN, 4, 4, 2, 4)  # lane, word, element, pair
    return v.permute(0, 2, 4, 1, 3).reshape(BN, 128)
