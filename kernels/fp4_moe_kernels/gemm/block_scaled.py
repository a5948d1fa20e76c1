"""The grouped GEMM on FP4 tensor cores, through `tl.dot_scaled`.

A subclass for each GPU has the tiles. That for sm_100 has a kernel of its own too.
"""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.formats.spec import Format
from fp4_moe_kernels.gemm.base import GemmPlan, GemmTensors, GroupedGemm, Problem, Product, Workload, group_for
from fp4_moe_kernels.gemm.tiled import tiled_gemm
from fp4_moe_kernels.gemm.tiles import Tile
from fp4_moe_kernels.gemm.work import Work
from fp4_moe_kernels.ops.launch import bind
from fp4_moe_kernels.ops.quantize import RowCoding
from fp4_moe_kernels.ops.route import Routing

WEIGHT_ROWS = 128


@dataclass(frozen=True)
class BlockScaledPlan(GemmPlan):
    input_format: Format
    widen: bool  # Triton multiplies FP4 by FP8 on sm_120's tensor cores only if both are FP8


@triton.jit
def _multiply(
    tensors: GemmTensors, work: Work, x_row: tl.tensor, weight_row: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """Weights are the left operand, so that a tile may hold as few as 16 pairs."""
    STEP: tl.constexpr = PLAN.tile.step
    X_PER_BYTE: tl.constexpr = 8 // PLAN.input_format.element.bits
    X_TYPE: tl.constexpr = "e2m1" if X_PER_BYTE == 2 else "e4m3"
    WEIGHT_TYPE: tl.constexpr = "e4m3" if PLAN.widen else "e2m1"
    block = tl.arange(0, STEP // PLAN.block)[None, :]
    codes_at = tensors.codes + weight_row[:, None] * (PLAN.k // 2) + tl.arange(0, STEP // 2)[None, :]
    scales_at = tensors.scales + weight_row[:, None] * (PLAN.k // PLAN.block) + block
    x_at = tensors.x + x_row[None, :] * (PLAN.k // X_PER_BYTE) + tl.arange(0, STEP // X_PER_BYTE)[:, None]
    x_scales_at = tensors.x_block_scales + x_row[:, None] * (PLAN.k // PLAN.block) + block
    sums = tl.full((weight_row.shape[0], x_row.shape[0]), 0, tl.float32)
    for step in range(work.start_step, work.end_step):
        codes = tl.load(codes_at + step * (STEP // 2))
        x = tl.load(x_at + step * (STEP // X_PER_BYTE))
        scales = tl.load(scales_at + step * (STEP // PLAN.block))
        x_scales = tl.load(x_scales_at + step * (STEP // PLAN.block))
        if PLAN.input_format.scale == "e4m3":
            scales = scales.to(tl.float8e4nv, bitcast=True)
            x_scales = x_scales.to(tl.float8e4nv, bitcast=True)
        if PLAN.widen:  # `s e e m` becomes the E4M3 `s 0 0 e e m 0 0`, which is its value / 64
            both = codes.to(tl.int8, bitcast=True)
            codes = tl.join(both << 4 >> 2, both >> 2).reshape(weight_row.shape[0], STEP) & -0x64
            codes = codes.to(tl.float8e4nv, bitcast=True)
        sums = tl.dot_scaled(codes, scales, WEIGHT_TYPE, x, x_scales, X_TYPE, sums)
    return sums * 64.0 if PLAN.widen else sums


@triton.jit(do_not_specialize=["num_pairs"])
def _scaled_gemm_kernel(tensors: GemmTensors, routing: Routing, num_pairs: tl.tensor, PLAN: tl.constexpr) -> None:
    tiled_gemm(tensors, routing, num_pairs, PLAN, _multiply)


class BlockScaledGemm(GroupedGemm):
    """Both operands reach the tensor core as they are: codes, and a scale for each block."""

    @staticmethod
    def takes(weight_format: Format, input_format: Format) -> bool:
        """NVFP4 by NVFP4, and MXFP4 by MXFP4 or MXFP8."""
        return weight_format.scale == input_format.scale

    @property
    def widens(self) -> bool:
        """Whether the weights must become FP8 first."""
        return False

    def coding(self, width: int, dtype: torch.dtype) -> RowCoding:
        return RowCoding(self.input_format, torch.uint8, width, self.features)

    def encode(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return codes, scales, torch.ones(codes.shape[:2], dtype=torch.float32, device=codes.device)

    def tile_pairs(self, pairs_per_expert: float, shortest_k: int, batch_invariant: bool) -> int:
        for most_pairs, tile_pairs in ((8, 16), (20, 32), (48, 64)):
            if pairs_per_expert <= most_pairs:
                return tile_pairs
        return 128

    def default_tile(self, problem: Problem, workload: Workload) -> Tile:
        tile = next(tile for tile in self.tiles(problem) if tile.pairs == workload.tile_pairs)
        return replace(tile, split=self.split_for(problem, workload, tile), group=group_for(problem, workload))

    def product(self, plan: GemmPlan) -> Product:
        plan = BlockScaledPlan(**vars(plan), input_format=self.input_format, widen=self.widens)
        options = {"num_warps": plan.tile.warps, "num_stages": plan.tile.stages}
        return Product(bind(_scaled_gemm_kernel, plan, dependent=plan.features.dependent_launch, **options))
