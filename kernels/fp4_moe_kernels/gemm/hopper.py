"""The grouped GEMM for sm_90: its choice of tiles, and its registers.

The thresholds were tuned on an H100 SXM, on the Qwen3-30B, DeepSeek-V3 (TP 8), Mixtral and gpt-oss shapes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fp4_moe_kernels.gemm.base import GemmPlan, Problem, Product, Workload, group_for
from fp4_moe_kernels.gemm.hopper_kernel import hopper_gemm_kernel
from fp4_moe_kernels.gemm.mma import MmaGemm
from fp4_moe_kernels.gemm.tiles import Tile
from fp4_moe_kernels.gemm.unpacking import UnpackingGemm
from fp4_moe_kernels.ops.launch import bind

# The smallest 16-bit batches go to the `mma.sync` kernel, which reads the same weights and starts sooner: one token
# of Qwen3-30B takes 14.7 us there, against 16.2. In FP8 it loses, since sm_90 widens its operands to FP16.
_MMA_PAIRS = 8
_DEFAULT_TILES = {
    16: Tile(pairs=16, weight_rows=64, warps=4, stages=3, programs_per_sm=4),
    32: Tile(pairs=32, weight_rows=128, warps=4, stages=3, programs_per_sm=2),
    64: Tile(pairs=64, weight_rows=128, warps=4, stages=4, programs_per_sm=2),
    128: Tile(pairs=128, weight_rows=256, warps=8, stages=4, programs_per_sm=1),
    256: Tile(pairs=256, weight_rows=128, warps=8, stages=4, programs_per_sm=1),
}
_WIDE_TILE_OF_16 = Tile(pairs=16, weight_rows=128, warps=4, stages=3, programs_per_sm=3)
_OTHER_TILES = (
    _WIDE_TILE_OF_16,
    Tile(pairs=32, weight_rows=64, warps=4, stages=3, programs_per_sm=3),
    Tile(pairs=64, weight_rows=256, warps=8, stages=4, programs_per_sm=1),
    Tile(pairs=128, weight_rows=128, warps=8, stages=4, programs_per_sm=1),
)


@dataclass(frozen=True)
class HopperPlan(GemmPlan):
    """Registers are counted for one thread."""

    multiplier_registers: int
    loader_registers: int

    @property
    def warpgroups(self) -> int:
        """Those that multiply."""
        return self.tile.warps // 4

    @property
    def warpgroup_rows(self) -> int:
        return self.tile.weight_rows // self.warpgroups


class HopperGemm(UnpackingGemm):
    name = "hopper"

    @property
    def _mma(self) -> MmaGemm:
        return MmaGemm(self.target, self.weight_format, self.input_format)

    def tile_pairs(self, pairs_per_expert: float, shortest_k: int, batch_invariant: bool) -> int:
        if self.is_fp8 and pairs_per_expert >= 256 and shortest_k >= 4096:
            return 256  # half the unpacking, which pays only when K is long
        if pairs_per_expert <= 1 and not self.is_fp8 and not batch_invariant:
            return _MMA_PAIRS
        for most_pairs, tile_pairs in ((4, 16), (16, 32), (32, 64)):
            if pairs_per_expert <= most_pairs:
                return tile_pairs
        return 128

    def default_tile(self, problem: Problem, workload: Workload) -> Tile:
        if workload.tile_pairs == _MMA_PAIRS:
            return self._mma.default_tile(problem, workload)
        tile = _DEFAULT_TILES[workload.tile_pairs]
        if tile.pairs > 16:
            return replace(tile, group=group_for(problem, workload))
        units = workload.tiles * problem.n // tile.weight_rows
        programs = tile.programs_per_sm * self.target.processors
        if programs < units <= 1.5 * programs:  # one round of wide programs beats two of narrow ones
            return _WIDE_TILE_OF_16
        if not workload.may_split:
            return tile
        return replace(tile, split=max(1, min(4, programs // units, problem.k // 1280)))

    def tiles(self, problem: Problem) -> Iterator[Tile]:
        for tile in (*_DEFAULT_TILES.values(), *_OTHER_TILES):
            if self.is_fp8 or tile.pairs < 256:
                yield tile
        if not self.is_fp8:
            yield from (tile for tile in self._mma.tiles(problem) if tile.pairs == _MMA_PAIRS)

    def product(self, plan: GemmPlan) -> Product:
        tile = plan.tile
        if tile.pairs == _MMA_PAIRS:
            return self._mma.product(plan)
        warpgroups = tile.warps // 4
        # An SM's 65,536 registers are shared evenly at launch; then the loader gives up what it can.
        at_launch = 512 // (tile.programs_per_sm * (warpgroups + 1)) // 8 * 8
        loader = 40 if tile.pairs * self.input_bytes <= 64 else 56
        multiplier = (at_launch * (warpgroups + 1) - loader) // warpgroups // 8 * 8
        plan = HopperPlan(**vars(plan), multiplier_registers=multiplier, loader_registers=loader)
        launch = bind(hopper_gemm_kernel, plan, dependent=True, maxnreg=at_launch)
        return Product(launch, most_programs=tile.programs_per_sm * self.target.processors)
