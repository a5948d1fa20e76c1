"""The grouped GEMM on the scaled matrix instructions of AMD's gfx950: its tiles."""

from collections.abc import Iterator
from dataclasses import replace

from fp4_moe_kernels.gemm.base import Problem
from fp4_moe_kernels.gemm.block_scaled import WEIGHT_ROWS, BlockScaledGemm
from fp4_moe_kernels.gemm.tiles import Tile


class Cdna4Gemm(BlockScaledGemm):
    name = "cdna4"

    def tiles(self, problem: Problem) -> Iterator[Tile]:
        """For each count of pairs, the longest step first. Four warps give each SIMD of a compute unit one."""
        for pairs in (16, 32, 64, 128):
            tile = Tile(pairs, WEIGHT_ROWS, warps=4, stages=2)
            if problem.k % 256 == 0:
                yield replace(tile, step=256)
            yield tile
