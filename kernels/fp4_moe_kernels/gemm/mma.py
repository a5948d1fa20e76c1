"""The grouped GEMM for NVIDIA GPUs that have neither Hopper's `wgmma` nor FP4 cores for the format: its tiles."""

from collections.abc import Iterator
from dataclasses import replace

from fp4_moe_kernels.formats.spec import Format
from fp4_moe_kernels.gemm.base import GemmPlan, Problem, Product, Workload, group_for
from fp4_moe_kernels.gemm.mma_kernel import mma_gemm_kernel
from fp4_moe_kernels.gemm.tiles import Tile
from fp4_moe_kernels.gemm.unpacking import UnpackingGemm
from fp4_moe_kernels.ops.launch import bind
from fp4_moe_kernels.target import Target

# For each count of pairs, the fastest on an H100 comes first. There, two programs of 64 x 128 to an SM are up to 14%
# faster than one of 64 x 256, and 128 pairs are slower than 64.
_TILES = (
    Tile(pairs=8, weight_rows=64, warps=4, stages=4),
    Tile(pairs=8, weight_rows=128, warps=4, stages=4),
    Tile(pairs=16, weight_rows=64, warps=4, stages=4),
    Tile(pairs=16, weight_rows=128, warps=4, stages=3),
    Tile(pairs=32, weight_rows=128, warps=4, stages=3),
    Tile(pairs=32, weight_rows=128, warps=4, stages=2),
    Tile(pairs=64, weight_rows=128, warps=4, stages=3),
    Tile(pairs=64, weight_rows=128, warps=4, stages=2),
    Tile(pairs=64, weight_rows=256, warps=8, stages=2),
)
_WARPS_TO_AN_SM = 8  # with fewer, the tensor cores idle while the weights are unpacked


class MmaGemm(UnpackingGemm):
    name = "mma"

    @staticmethod
    def takes(target: Target, input_format: Format) -> bool:
        """`fp8` rounds each weight to E4M3, which this unpacking does only for FP8 tensor cores."""
        return target.capability >= 80 and (target.has_fp8_cores or input_format.name != "fp8")

    def tile_pairs(self, pairs_per_expert: float, shortest_k: int, batch_invariant: bool) -> int:
        for most_pairs, tile_pairs in ((2, 8), (6, 16), (48, 32)):
            if pairs_per_expert <= most_pairs:
                return tile_pairs
        return 64

    def default_tile(self, problem: Problem, workload: Workload) -> Tile:
        tiles = [tile for tile in self.tiles(problem) if tile.pairs == workload.tile_pairs]
        tile = next((tile for tile in tiles if self._programs_per_sm(tile) * tile.warps >= _WARPS_TO_AN_SM), tiles[0])
        split = self.split_for(problem, workload, tile, programs_per_sm=_WARPS_TO_AN_SM // tile.warps)
        return replace(tile, split=split, group=group_for(problem, workload))

    def tiles(self, problem: Problem) -> Iterator[Tile]:
        for tile in _TILES:
            if self._programs_per_sm(tile) and problem.n % tile.weight_rows == 0:
                yield tile

    def _programs_per_sm(self, tile: Tile) -> int:
        """How many its shared memory holds."""
        reserved = 1024
        needed = tile.stages * self.stage_bytes(tile.pairs, tile.weight_rows)
        return (self.target.shared_memory + reserved) // (needed + reserved)

    def product(self, plan: GemmPlan) -> Product:
        return Product(bind(mma_gemm_kernel, plan, dependent=plan.features.dependent_launch, num_warps=plan.tile.warps))
