"""The grouped GEMM on the FP4 tensor cores of sm_100, sm_103 and sm_110: its weights' layout and its tiles."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from fp4_moe_kernels.gemm.base import GemmPlan, Problem, Product, Workload
from fp4_moe_kernels.gemm.block_scaled import WEIGHT_ROWS, BlockScaledGemm
from fp4_moe_kernels.gemm.tcgen05_kernel import Tcgen05Plan, tcgen05_gemm_kernel
from fp4_moe_kernels.gemm.tiles import STEP, Tile
from fp4_moe_kernels.ops.launch import bind

# With a step that fills 128 bytes of shared memory to a row. For each count of pairs the default comes first. It leaves
# room for three programs on an SM, or two from 64 pairs on, so that one loads while another starts or stores.
# These follow from the sizes alone: no Blackwell has timed them.
_TILES = (
    Tile(pairs=16, weight_rows=WEIGHT_ROWS, warps=4, stages=3),
    Tile(pairs=16, weight_rows=WEIGHT_ROWS, warps=4, stages=5),
    Tile(pairs=32, weight_rows=WEIGHT_ROWS, warps=4, stages=3),
    Tile(pairs=64, weight_rows=WEIGHT_ROWS, warps=4, stages=4),
    Tile(pairs=128, weight_rows=WEIGHT_ROWS, warps=8, stages=3),
    Tile(pairs=256, weight_rows=WEIGHT_ROWS, warps=8, stages=4),
)


def to_lanes(tensor: Tensor) -> Tensor:
    """[experts, N, bytes] to [experts, N / 128, 128, bytes], each strip's rows in the order of tensor memory's lanes.

    A warp can read only its own 32 lanes. It gets rows 16w to 16w + 15 of each half of the strip, as from `mma.sync`.
    """
    return tensor.unflatten(1, (-1, 2, 4, 16)).transpose(2, 3).flatten(2, 4)


class Tcgen05Gemm(BlockScaledGemm):
    name = "tcgen05"

    def encode(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Codes become [experts, N / 128, K / 128, 128, 64], and scales lie at their `interleaved_offset`."""
        codes, scales, units = super().encode(codes, scales)
        panels = to_lanes(codes).unflatten(3, (-1, STEP // 2)).transpose(2, 3)
        tiles = to_lanes(scales).unflatten(3, (-1, 4)).unflatten(2, (4, 32)).transpose(2, 4)
        return panels, tiles, units

    def default_tile(self, problem: Problem, workload: Workload) -> Tile:
        """Where there are too few programs for three to an SM, each takes more stages to keep as many loads going."""
        tile = super().default_tile(problem, workload)
        if workload.tiles * (problem.n // WEIGHT_ROWS) * tile.split > 2 * self.target.processors:
            return tile
        return replace(tile, stages=max(other.stages for other in self.tiles(problem) if other.pairs == tile.pairs))

    def tiles(self, problem: Problem) -> Iterator[Tile]:
        for tile in _TILES:
            if self.input_format.name == "mxfp8":
                yield tile
            elif problem.k % 256 == 0:
                yield replace(tile, step=256)
            else:  # as many bytes, in stages of half the size
                yield replace(tile, stages=2 * tile.stages)

    def product(self, plan: GemmPlan) -> Product:
        plan = Tcgen05Plan(**vars(plan), input_format=self.input_format)
        dependent = plan.features.dependent_launch
        return Product(bind(tcgen05_gemm_kernel, plan, dependent=dependent, num_warps=plan.tile.warps))
