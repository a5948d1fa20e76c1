"""The grouped GEMM on the FP4 tensor cores of sm_120 and sm_121: its tiles."""

from collections.abc import Iterator
from dataclasses import replace

from fp4_moe_kernels.gemm.base import Problem
from fp4_moe_kernels.gemm.block_scaled import WEIGHT_ROWS, BlockScaledGemm
from fp4_moe_kernels.gemm.tiles import Tile


class BlackwellGemm(BlockScaledGemm):
    name = "blackwell"

    @property
    def widens(self) -> bool:
        return self.input_format.name == "mxfp8"

    def tiles(self, problem: Problem) -> Iterator[Tile]:
        """For each count of pairs, the longest step that 99 KB of shared memory allow comes first."""
        for pairs in (16, 32, 64, 128):
            tile = Tile(pairs, WEIGHT_ROWS, warps=8 if pairs > 32 else 4, stages=3)
            if problem.k % 256 == 0 and pairs <= 32:
                yield replace(tile, step=256)
            yield tile
