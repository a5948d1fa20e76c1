"""The weight encoding of the Hopper and `mma.sync` GEMMs, and the PTX that unpacks it. Each half mirrors the other.

Weights are the tensor core's register operand, so decoded weights never pass through shared memory.
The bits of eight codes are rearranged within their 32-bit word so that a value costs one or two
instructions. The input's columns are stored in another order, so that each thread owns whole scale blocks.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.formats.codes import E4M3
from fp4_moe_kernels.formats.window import window_for
from fp4_moe_kernels.gemm.base import GroupedGemm, to_panels
from fp4_moe_kernels.gemm.tiles import STEP
from fp4_moe_kernels.ops.quantize import RowCoding


@dataclass(frozen=True)
class RegisterOrder:
    """The `ColumnOrder` in which each of four lanes meets a quarter of a step, one register after another."""

    values_per_register: int

    @property
    def arrange(self) -> Any:
        return _to_register_order

    def columns(self, width: int) -> Tensor:
        registers = STEP // 4 // self.values_per_register
        columns = torch.arange(width, device="cpu").view(-1, 4, registers, self.values_per_register)
        return columns.transpose(1, 2).flatten()


@triton.jit
def _to_register_order(data: tl.tensor) -> tl.tensor:
    ROWS: tl.constexpr = data.shape[0]
    K: tl.constexpr = data.shape[1]
    PER_REGISTER: tl.constexpr = 32 // data.dtype.primitive_bitwidth
    by_lane = data.reshape(ROWS, K // 128, 4, 32 // PER_REGISTER, PER_REGISTER)
    return by_lane.permute(0, 1, 3, 2, 4).reshape(ROWS, K)


class UnpackingGemm(GroupedGemm):
    """A GEMM on this encoding. It multiplies in E4M3 for `fp8`, and otherwise in 16 bits."""

    @property
    def is_fp8(self) -> bool:
        return self.input_format.name == "fp8"

    @property
    def input_bytes(self) -> int:
        """Of one value."""
        return 1 if self.is_fp8 else 2

    def stage_bytes(self, pairs: int, weight_rows: int) -> int:
        """The shared memory that one step's input, codes and scales take."""
        return pairs * STEP * self.input_bytes + weight_rows * (STEP // 2 + STEP // self.weight_format.block)

    def coding(self, width: int, dtype: torch.dtype) -> RowCoding:
        dtype = torch.float8_e4m3fn if self.is_fp8 else self.value_type(dtype)
        return RowCoding(self.input_format, dtype, width, self.features, RegisterOrder(4 // self.input_bytes))

    def encode(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        k = 2 * codes.shape[2]
        window = window_for(self.input_format)
        codes, scales, units = window.fit(codes, scales, self.weight_format)
        if self.is_fp8:
            values = window.decode(scales)
            scales = E4M3.encode(values * 0.5) + E4M3.encode(values * 0.75) - 4
        words = _move_bits(codes, _fp8_place if self.is_fp8 else _bf16_place)
        return to_panels(words, k), to_panels(scales, k), units


def _fp8_place(code: int, bit: int) -> int:
    """Magnitudes stay put, to index a table. Signs go to where a shift by 4, or none, tops their byte."""
    if bit < 3:
        return 4 * code + bit
    return 8 * code + 3 if code < 4 else 8 * (code - 4) + 7


def _bf16_place(code: int, bit: int) -> int:
    """Two codes share a register. Three such reach BF16's bits 15 and 8..6 by a shift; the fourth fills the gaps."""
    register, half = divmod(code, 2)
    if register < 3:
        return 16 * half + (6, 7, 8, 15)[bit] - 3 * register
    return 16 * half + (10, 11, 13, 14)[bit]


def _move_bits(codes: Tensor, place: Callable[[int, int], int]) -> Tensor:
    """Within each word, move bit b of code c to `place(c, b)`."""
    masks: dict[int, int] = defaultdict(int)  # of the bits that arrive by each shift
    for source in range(32):
        destination = place(*divmod(source, 4))
        masks[destination - source] |= 1 << destination
    words = codes.view(torch.int32)
    moved = torch.zeros_like(words)
    for shift, mask in masks.items():
        shifted = words << shift if shift >= 0 else words >> -shift
        signed_mask = mask - 2**32 if mask >= 2**31 else mask
        moved |= shifted.bitwise_and_(signed_mask)
    return moved.view(torch.uint8)


# Packed inline assembly receives a thread's adjacent registers. Packing more values than lie side by side
# in the operand (two for 16 bits, four for FP8) scrambles them silently.

# $2: the codes. $3 and $7: the table. $0 and $1: four weights each.
_WORD_TO_FP8 = tl.constexpr("""{
    .reg .b32 m, n, a, b, t;
    and.b32 m, $2, 0x77777777; shr.u32 n, m, 16; shl.b32 t, $2, 4;
    prmt.b32 a, $3, $7, m; prmt.b32 b, $3, $7, n;
    lop3.b32 $0, t, 0x80808080, a, 0xE2; lop3.b32 $1, $2, 0x80808080, b, 0xE2;
}""")

# $4: the codes, which go to a, b, c and d, two to each. `lop3 r, x, mask, y, 0xEA` is r = x & mask | y.
_PLACE_AS_BF16 = """
    and.b32 a, $4, 0x81C081C0;
    shl.b32 b, $4, 3; and.b32 b, b, 0x81C081C0;
    shl.b32 c, $4, 6; and.b32 c, c, 0x81C081C0;
    shl.b32 d, $4, 1; and.b32 d, d, 0x80008000;
    shr.u32 t, $4, 5; lop3.b32 d, t, 0x01000100, d, 0xEA;
    shr.u32 t, $4, 4; lop3.b32 d, t, 0x00C000C0, d, 0xEA;
"""
# FP16 wants each magnitude three bits nearer to its sign, which is where the next register's shift puts it.
_PLACE_AS_FP16 = """
    and.b32 a, $4, 0x80008000;
    shl.b32 t, $4, 3; lop3.b32 a, t, 0x0E000E00, a, 0xEA; and.b32 b, t, 0x80008000;
    shl.b32 t, $4, 6; lop3.b32 b, t, 0x0E000E00, b, 0xEA; and.b32 c, t, 0x80008000;
    shl.b32 t, $4, 9; lop3.b32 c, t, 0x0E000E00, c, 0xEA;
    shl.b32 d, $4, 1; and.b32 d, d, 0x80008000;
    shr.u32 t, $4, 2; lop3.b32 d, t, 0x08000800, d, 0xEA;
    shr.u32 t, $4, 1; lop3.b32 d, t, 0x06000600, d, 0xEA;
"""


def _word_to_16_bits(place: str, multiply: str) -> tl.constexpr:
    """`multiply` scales one register by $5, into one of $0 to $3."""
    products = " ".join(multiply.format(out=f"${index}", codes=name) for index, name in enumerate("abcd"))
    return tl.constexpr(f"{{ .reg .b32 a, b, c, d, t; {place} {products} }}")


_WORD_TO_FP16 = _word_to_16_bits(_PLACE_AS_FP16, "mul.f16x2 {out}, {codes}, $5;")
_WORD_TO_BF16 = _word_to_16_bits(_PLACE_AS_BF16, "mul.bf16x2 {out}, {codes}, $5;")
# Before sm_90, BF16 has only a fused product. Adding -0 changes nothing.
_WORD_TO_BF16_FUSED = _word_to_16_bits(
    _PLACE_AS_BF16 + "mov.b32 t, 0x80008000;", "fma.rn.bf16x2 {out}, {codes}, $5, t;"
)


@triton.jit
def _for_each_code_unit(per_block: tl.tensor, UNITS: tl.constexpr) -> tl.tensor:
    """[rows, blocks] to [rows, UNITS], by repeating each block's value."""
    ROWS: tl.constexpr = per_block.shape[0]
    BLOCKS: tl.constexpr = per_block.shape[1]
    return tl.broadcast_to(per_block[:, :, None], (ROWS, BLOCKS, UNITS // BLOCKS)).reshape(ROWS, UNITS)


@triton.jit
def weights_to_fp8(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """E4M3 [rows, 128] in `RegisterOrder`, from encoded uint8 codes [rows, 64] and uint32 scales [rows, blocks].

    Each block's eight magnitudes, times its scale, form an E4M3 table that PRMT indexes. For a scale byte s,
    s >> 1 is the E4M3 byte of scale / 2, and ((s + 1) >> 1) + 4 that of scale * 3/4, rounded. Each doubling
    adds 8. The shift leaves rubbish in the sign bits, which the codes' signs replace.
    """
    ROWS: tl.constexpr = codes.shape[0]
    lower_table = _for_each_code_unit(scales * 0x00808080 + 0x0C880000, 64)
    upper_table = _for_each_code_unit((scales * 0x01010101 + 0x39302920) >> 1, 64)
    first, second = tl.inline_asm_elementwise(
        _WORD_TO_FP8,
        constraints="=&r,=&r,r,r,r,r,r,r,r,r,r",
        args=[codes, lower_table, upper_table],
        dtype=(tl.float8e4nv, tl.float8e4nv),
        is_pure=True,
        pack=4,
    )
    values = tl.join(first, second).reshape(ROWS, 4, 4, 4, 2)  # row, lane, word, element, register
    return values.permute(0, 2, 4, 1, 3).reshape(ROWS, 128)


@triton.jit
def weights_to_16_bits(
    codes: tl.tensor, scales: tl.tensor, TYPE: tl.constexpr, HAS_BF16_MUL: tl.constexpr
) -> tl.tensor:
    """[rows, 128] in `RegisterOrder`, from encoded uint16 codes [rows, 32] and uint32 scales [rows, blocks].

    Masked into place, a code reads as its value times 2^-126 in BF16, or 2^-14 in FP16. A scale is a byte of
    `WIDE_WINDOW`, and becomes that type's number with the opposite power of two, twice over. One multiply then gives
    two weights. They are exact in BF16. In FP16 they are for NVFP4, and for MXFP4 within 2^24 of the row's largest.
    """
    ROWS: tl.constexpr = codes.shape[0]
    if TYPE.is_fp16():
        PTX: tl.constexpr = _WORD_TO_FP16
        twice = tl.maximum(scales, 8) * 0x00800080 - 0x04000400  # under 8, every weight rounds to zero
    else:
        PTX: tl.constexpr = _WORD_TO_BF16 if HAS_BF16_MUL else _WORD_TO_BF16_FUSED  # type: ignore[no-redef]
        twice = scales * 0x00100010 + 0x6F806F80
    a, b, c, d = tl.inline_asm_elementwise(
        PTX,
        constraints="=&r,=&r,=&r,=&r,r,r,r",
        args=[codes, _for_each_code_unit(twice, 32)],
        dtype=(tl.uint16, tl.uint16, tl.uint16, tl.uint16),
        is_pure=True,
        pack=2,
    )
    values = tl.join(tl.join(a, c), tl.join(b, d)).reshape(ROWS, 4, 4, 2, 4)  # row, lane, word, element, register
    return values.permute(0, 2, 4, 1, 3).reshape(ROWS, 128).to(TYPE, bitcast=True)
