"""The grouped GEMM on FP4 tensor cores (sm_100 and sm_120), through `tl.dot_scaled`."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.formats.spec import Format
from fp4_moe_kernels.gemm.base import GroupedGemm, Problem, Product, Workload
from fp4_moe_kernels.gemm.tiled import TiledPlan, tiled_gemm
from fp4_moe_kernels.ops.launch import bind
from fp4_moe_kernels.ops.quantize import RowCoding

# With fewer weight rows, or fewer than 16 pairs, sm_100 silently falls back to a 16-bit product.
_WEIGHT_ROWS = 128


@dataclass(frozen=True)
class BlackwellPlan(TiledPlan):
    activations: Format
    step: int  # along K
    widen: bool  # Triton multiplies FP4 by FP8 on sm_120's tensor cores only if both are FP8


@triton.jit
def _multiply(
    x_ptr: tl.tensor, x_blocks_ptr: tl.tensor, codes_ptr: tl.tensor, scales_ptr: tl.tensor, source: tl.tensor,
    weight_row: tl.tensor, P: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Weights are the left operand, so that a tile may hold as few as 16 pairs."""
    X_PER_BYTE: tl.constexpr = 8 // P.activations.element.bits
    X_TYPE: tl.constexpr = "e2m1" if X_PER_BYTE == 2 else "e4m3"
    W_TYPE: tl.constexpr = "e4m3" if P.widen else "e2m1"
    block = tl.arange(0, P.step // P.block)[None, :]
    codes_at = codes_ptr + weight_row[:, None] * (P.k // 2) + tl.arange(0, P.step // 2)[None, :]
    scales_at = scales_ptr + weight_row[:, None] * (P.k // P.block) + block
    x_at = x_ptr + source[None, :] * (P.k // X_PER_BYTE) + tl.arange(0, P.step // X_PER_BYTE)[:, None]
    x_blocks_at = x_blocks_ptr + source[:, None] * (P.k // P.block) + block
    acc = tl.full((P.weight_rows, P.tile_rows), 0, tl.float32)
    for step in range(P.k // P.step):
        codes, x = tl.load(codes_at + step * (P.step // 2)), tl.load(x_at + step * (P.step // X_PER_BYTE))
        scales = tl.load(scales_at + step * (P.step // P.block))
        x_blocks = tl.load(x_blocks_at + step * (P.step // P.block))
        if P.activations.scale == "e4m3":
            scales, x_blocks = scales.to(tl.float8e4nv, bitcast=True), x_blocks.to(tl.float8e4nv, bitcast=True)
        if P.widen:  # `s e e m` becomes the E4M3 `s 0 0 e e m 0 0`, which is its value / 64
            pairs = codes.to(tl.int8, bitcast=True)
            codes = tl.join(pairs << 4 >> 2, pairs >> 2).reshape(P.weight_rows, P.step) & -0x64
            codes = codes.to(tl.float8e4nv, bitcast=True)
        acc = tl.dot_scaled(codes, scales, W_TYPE, x, x_blocks, X_TYPE, acc)
    return acc * 64.0 if P.widen else acc


@triton.jit(do_not_specialize=["pairs"])
def _blackwell_gemm_kernel(
    x_ptr: tl.tensor, x_blocks_ptr: tl.tensor, x_scales_ptr: tl.tensor, codes_ptr: tl.tensor,
    scales_ptr: tl.tensor, row_scales_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    pair_of_row_ptr: tl.tensor, tiles_ptr: tl.tensor, map_ptr: tl.tensor, pairs: tl.tensor, P: tl.constexpr,
) -> None:  # fmt: skip
    tiled_gemm(
        x_ptr, x_blocks_ptr, x_scales_ptr, codes_ptr, scales_ptr, row_scales_ptr, bias_ptr, y_ptr,
        pair_of_row_ptr, tiles_ptr, map_ptr, P, _multiply,
    )  # fmt: skip


class BlackwellGemm(GroupedGemm):
    name = "blackwell"

    @staticmethod
    def takes(weights: Format, activations: Format) -> bool:
        """NVFP4 by NVFP4, and MXFP4 by MXFP4 or MXFP8."""
        return weights.scale == activations.scale

    def coding(self, width: int, dtype: torch.dtype) -> RowCoding:
        return RowCoding(self.activations, torch.uint8, width, native=self.native)

    def encode(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return codes, scales, torch.ones(codes.shape[:2], dtype=torch.float32, device=codes.device)

    def tile_rows(self, rows_per_expert: float, shortest_k: int) -> int:
        return 16 if rows_per_expert <= 8 else 32 if rows_per_expert <= 20 else 64 if rows_per_expert <= 48 else 128

    def plan(self, problem: Problem, workload: Workload) -> Product:
        rows = problem.tile_rows
        small = self.target.capability >= 120  # 99 KB of shared memory, and sums in registers
        long_step = problem.k % 256 == 0 and rows <= (32 if small else 64)
        plan = BlackwellPlan(
            **vars(problem), weight_rows=_WEIGHT_ROWS, native=self.native, activations=self.activations,
            step=256 if long_step else 128, widen=small and self.activations.name == "mxfp8",
        )  # fmt: skip
        options = {"num_warps": 8 if rows > 32 else 4, "num_stages": 3 if small else 4}
        if not small and rows <= 32:  # else ptxas spills, to reach an occupancy that shared memory rules out
            options["maxnreg"] = 168
        return Product(bind(_blackwell_gemm_kernel, plan, self.native, **options))
