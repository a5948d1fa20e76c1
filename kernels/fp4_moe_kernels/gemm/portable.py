"""The grouped GEMM for any GPU and for the interpreter: integer decoding and `tl.dot`, with no PTX."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.formats.codes import unpack_nibbles
from fp4_moe_kernels.formats.window import ScaleWindow, window_for
from fp4_moe_kernels.gemm.base import ALIGNMENT, GroupedGemm, Problem, Product, Workload, to_panels
from fp4_moe_kernels.gemm.tiled import TiledPlan, tiled_gemm
from fp4_moe_kernels.ops.launch import bind
from fp4_moe_kernels.ops.numerics import INTERPRETED, from_bits, narrow, round_to, widen
from fp4_moe_kernels.ops.quantize import RowCoding


@dataclass(frozen=True)
class PortablePlan(TiledPlan):
    window: ScaleWindow


@triton.jit
def _decode(nibbles: tl.tensor, scales: tl.tensor, TYPE: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """[N, 64] codes in the top nibble of an int16, and their [N, 64 / block] scale bytes."""
    # `s e e m` becomes the FP16 `s 0 0 0 e e m 0...`, which is its value times 2^-14.
    values = (nibbles >> 3 & -0x7200).to(tl.float16, bitcast=True).to(tl.float32)
    scale = from_bits((scales.to(tl.int32) << 20) + (P.window.least_bits + (14 << 23)))
    values = (values.reshape(P.weight_rows, 64 // P.block, P.block) * scale[:, :, None]).reshape(P.weight_rows, 64)
    ROUNDING: tl.constexpr = P.window.rounding
    if ROUNDING is not None:
        values = round_to(values, ROUNDING, False)
    return narrow(values, TYPE)


@triton.jit
def _multiply(
    x_ptr: tl.tensor, _x_blocks_ptr: tl.tensor, codes_ptr: tl.tensor, scales_ptr: tl.tensor, source: tl.tensor,
    weight_row: tl.tensor, P: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Weights are the right operand. On the left they would come from registers, which races on Hopper."""
    SCALES: tl.constexpr = 64 // P.block
    panel_row = (weight_row // 64 * (P.k // 128 * 64) + weight_row % 64)[:, None]
    codes_at = codes_ptr + panel_row * 64 + tl.arange(0, 64)[None, :]
    scales_at = scales_ptr + panel_row * (2 * SCALES) + tl.arange(0, SCALES)[None, :]
    x_at = x_ptr + source[:, None] * P.k + tl.arange(0, 64)[None, :]
    acc = tl.full((P.tile_rows, P.weight_rows), 0, tl.float32)
    for step in range(P.k // 128):
        codes = tl.load(codes_at + step * (64 * 64)).to(tl.int16)
        for half in tl.static_range(2):
            x = tl.load(x_at + (step * 128 + half * 64))
            scales = tl.load(scales_at + (step * (64 * 2 * SCALES) + half * SCALES))
            w = _decode(codes << (12 - 4 * half), scales, x.dtype, P)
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
        """Byte j of each 128 values holds values j and j + 64, so that decoding interleaves nothing."""
        k = 2 * codes.shape[2]
        codes, scales, units = window_for(self.activations).fit(codes, scales, self.weights)
        low, high = unpack_nibbles(codes).unflatten(2, (-1, 2, ALIGNMENT // 2)).unbind(3)
        return to_panels(low | high << 4, k), to_panels(scales, k), units

    def tile_rows(self, rows_per_expert: float, shortest_k: int) -> int:
        return 16 if rows_per_expert <= 8 else 64 if rows_per_expert <= 48 else 128

    def plan(self, problem: Problem, workload: Workload) -> Product:
        rows = problem.tile_rows
        plan = PortablePlan(
            **vars(problem), weight_rows=64 if rows == 16 else 128, native=False, window=window_for(self.activations)
        )
        warps, stages = (4, 3) if rows == 16 else (8, 3) if rows == 64 else (8, 2)
        return Product(bind(_portable_gemm_kernel, plan, False, num_warps=warps, num_stages=stages))
