"""The grouped GEMM for any GPU and for the interpreter: integer decoding and `tl.dot`, with no PTX."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.formats.window import ScaleWindow, window_for
from fp4_moe_kernels.gemm.base import GemmPlan, GemmTensors, GroupedGemm, Problem, Product, Workload, to_panels
from fp4_moe_kernels.gemm.tiled import tiled_gemm
from fp4_moe_kernels.gemm.tiles import Tile
from fp4_moe_kernels.gemm.work import Work
from fp4_moe_kernels.ops.launch import bind
from fp4_moe_kernels.ops.numerics import INTERPRETED, from_bits, narrow, round_to, widen
from fp4_moe_kernels.ops.quantize import RowCoding
from fp4_moe_kernels.ops.route import Routing
from fp4_moe_kernels.target import Features

_TILES = {
    16: Tile(pairs=16, weight_rows=64, warps=4, stages=3),
    64: Tile(pairs=64, weight_rows=128, warps=8, stages=3),
    128: Tile(pairs=128, weight_rows=128, warps=8, stages=2),
}


@dataclass(frozen=True)
class PortablePlan(GemmPlan):
    window: ScaleWindow


@triton.jit
def _decode(codes: tl.tensor, scales: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """FP32 [rows, 128] from packed codes [rows, 64] and their scale bytes."""
    ROWS: tl.constexpr = codes.shape[0]
    ROUNDING: tl.constexpr = PLAN.window.rounding
    # `s e e m` moves to FP32's sign and to the foot of its exponent, where it reads as its value * 2^-126.
    both = codes.to(tl.int8, bitcast=True).to(tl.int32)
    bits = tl.join(both << 28 >> 6, both << 18) & -0x7E400000
    BOOST: tl.constexpr = 126 if ROUNDING is None else 120  # as much as the window leaves room for
    scale = from_bits((scales.to(tl.int32) << 20) + (PLAN.window.least_bits + (BOOST << 23)))
    values = from_bits(bits).reshape(ROWS, 128 // PLAN.block, PLAN.block) * scale[:, :, None]
    if ROUNDING is not None:
        values = round_to(values * 2.0 ** (126 - BOOST), ROUNDING, HAS_FP8=False)
    return values.reshape(ROWS, 128)


@triton.jit
def _multiply(
    tensors: GemmTensors, work: Work, x_row: tl.tensor, weight_row: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """Weights are the right operand. On the left they would come from registers, which races on Hopper."""
    SCALES: tl.constexpr = 128 // PLAN.block
    panel_row = (weight_row // 64 * (PLAN.k // 128 * 64) + weight_row % 64)[:, None]
    codes_at = tensors.codes + panel_row * 64 + tl.arange(0, 64)[None, :]
    scales_at = tensors.scales + panel_row * SCALES + tl.arange(0, SCALES)[None, :]
    x_at = tensors.x + x_row[:, None] * PLAN.k + tl.arange(0, 128)[None, :]
    sums = tl.full((x_row.shape[0], weight_row.shape[0]), 0, tl.float32)
    for step in range(work.start_step, work.end_step):
        x = tl.load(x_at + step * 128)
        codes = tl.load(codes_at + step * (64 * 64))
        scales = tl.load(scales_at + step * (64 * SCALES))
        weights = narrow(_decode(codes, scales, PLAN), x.dtype)
        if INTERPRETED:  # its BF16 product is wrong
            x = widen(x)
            weights = widen(weights)
        sums = tl.dot(x, weights.trans(), sums)
    return sums.trans()


@triton.jit(do_not_specialize=["num_pairs"])
def _portable_gemm_kernel(tensors: GemmTensors, routing: Routing, num_pairs: tl.tensor, PLAN: tl.constexpr) -> None:
    tiled_gemm(tensors, routing, num_pairs, PLAN, _multiply)


class PortableGemm(GroupedGemm):
    name = "portable"

    @property
    def features(self) -> Features:
        """None: it takes over when a GPU's own kernels fail, so it shares no shortcut with them."""
        return Features()

    def coding(self, width: int, dtype: torch.dtype) -> RowCoding:
        return RowCoding(self.input_format, self.value_type(dtype), width, self.features)

    def encode(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        k = 2 * codes.shape[2]
        codes, scales, units = window_for(self.input_format).fit(codes, scales, self.weight_format)
        return to_panels(codes, k), to_panels(scales, k), units

    def tile_pairs(self, pairs_per_expert: float, shortest_k: int, batch_invariant: bool) -> int:
        if pairs_per_expert <= 8:
            return 16
        return 64 if pairs_per_expert <= 48 else 128

    def default_tile(self, problem: Problem, workload: Workload) -> Tile:
        tile = _TILES[workload.tile_pairs]
        return replace(tile, split=self.split_for(problem, workload, tile))

    def tiles(self, problem: Problem) -> Iterator[Tile]:
        yield from _TILES.values()

    def product(self, plan: GemmPlan) -> Product:
        plan = PortablePlan(**vars(plan), window=window_for(self.input_format))
        return Product(bind(_portable_gemm_kernel, plan, num_warps=plan.tile.warps, num_stages=plan.tile.stages))
