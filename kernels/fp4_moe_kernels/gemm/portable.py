"""The grouped GEMM for any GPU and for the interpreter: integer decoding and `tl.dot`, with no PTX."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.formats.window import ScaleWindow, window_for
from fp4_moe_kernels.gemm.base import GroupedGemm, Problem, Product, Workload, to_panels
from fp4_moe_kernels.gemm.tiled import TiledPlan, tiled_gemm
from fp4_moe_kernels.ops.launch import bind
from fp4_moe_kernels.ops.numerics import INTERPRETED, from_bits, narrow, round_to, widen
from fp4_moe_kernels.ops.quantize import RowCoding


@dataclass(frozen=True)
class PortablePlan(TiledPlan):
    window: ScaleWindow


@triton.jit
def _decode(codes: tl.tensor, scales: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """FP32 [N, 128] from [N, 64] packed codes and their scale bytes."""
    ROUNDING: tl.constexpr = P.window.rounding
    # `s e e m` moves to FP32's sign and to the foot of its exponent, where it reads as its value * 2^-126.
    pairs = codes.to(tl.int8, bitcast=True).to(tl.int32)
    bits = tl.join(pairs << 28 >> 6, pairs << 18) & -0x7E400000
    BOOST: tl.constexpr = 126 if ROUNDING is None else 120  # as much as the window leaves room for
    scale = from_bits((scales.to(tl.int32) << 20) + (P.window.least_bits + (BOOST << 23)))
    values = from_bits(bits).reshape(P.weight_rows, 128 // P.block, P.block) * scale[:, :, None]
    if ROUNDING is not None:
        values = round_to(values * 2.0 ** (126 - BOOST), ROUNDING, False)
    return values.reshape(P.weight_rows, 128)


@triton.jit
def _multiply(
    x_ptr: tl.tensor, _x_blocks_ptr: tl.tensor, codes_ptr: tl.tensor, scales_ptr: tl.tensor, source: tl.tensor,
    weight_row: tl.tensor, P: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Weights are the right operand. On the left they would come from registers, which races on Hopper."""
    SCALES: tl.constexpr = 128 // P.block
    panel_row = (weight_row // 64 * (P.k // 128 * 64) + weight_row % 64)[:, None]
    codes_at = codes_ptr + panel_row * 64 + tl.arange(0, 64)[None, :]
    scales_at = scales_ptr + panel_row * SCALES + tl.arange(0, SCALES)[None, :]
    x_at = x_ptr + source[:, None] * P.k + tl.arange(0, 128)[None, :]
    acc = tl.full((P.tile_rows, P.weight_rows), 0, tl.float32)
    for step in range(P.k // 128):
        x = tl.load(x_at + step * 128)
        codes, scales = tl.load(codes_at + step * (64 * 64)), tl.load(scales_at + step * (64 * SCALES))
        w = narrow(_decode(codes, scales, P), x.dtype)
        if INTERPRETED:  # its BF16 product is wrong
            x, w = widen(x), widen(w)
        acc = tl.dot(x, w.trans(), acc)
    return acc.trans()


@triton.jit(do_not_specialize=["pairs"])
def _portable_gemm_kernel(
    x_ptr: tl.tensor, x_blocks_ptr: tl.tensor, x_scales_ptr: tl.tensor, codes_ptr: tl.tensor, scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor, pair_of_row_ptr: tl.tensor,
    tiles_ptr: tl.tensor, map_ptr: tl.tensor, pairs: tl.tensor, P: tl.constexpr,
) -> None:  # fmt: skip
    tiled_gemm(
        x_ptr, x_blocks_ptr, x_scales_ptr, codes_ptr, scales_ptr, row_scales_ptr, bias_ptr, y_ptr,
        pair_of_row_ptr, tiles_ptr, map_ptr, P, _multiply,
    )  # fmt: skip


class PortableGemm(GroupedGemm):
    name = "portable"

    @property
    def native(self) -> bool:
        return False

    def coding(self, width: int, dtype: torch.dtype) -> RowCoding:
        return RowCoding(self.activations, self.value_type(dtype), width)

    def encode(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        k = 2 * codes.shape[2]
        codes, scales, units = window_for(self.activations).fit(codes, scales, self.weights)
        return to_panels(codes, k), to_panels(scales, k), units

    def tile_rows(self, rows_per_expert: float, shortest_k: int) -> int:
        return 16 if rows_per_expert <= 8 else 64 if rows_per_expert <= 48 else 128

    def plan(self, problem: Problem, workload: Workload) -> Product:
        rows = problem.tile_rows
        plan = PortablePlan(
            **vars(problem), weight_rows=64 if rows == 16 else 128, native=False, window=window_for(self.activations)
        )
        warps, stages = (4, 3) if rows == 16 else (8, 3) if rows == 64 else (8, 2)
        return Product(bind(_portable_gemm_kernel, plan, False, num_warps=warps, num_stages=stages))
