"""The grouped GEMM for sm_90: its operands and its choice of tiles.

The thresholds were tuned on an H100 SXM, on the Qwen3-30B, DeepSeek-V3 (TP 8), Mixtral and gpt-oss shapes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp4_moe_kernels.formats.window import window_for
from fp4_moe_kernels.gemm.base import GroupedGemm, Problem, Product, Workload
from fp4_moe_kernels.gemm.hopper_kernel import hopper_gemm_kernel
from fp4_moe_kernels.gemm.hopper_unpack import encode_weights
from fp4_moe_kernels.ops.launch import bind
from fp4_moe_kernels.ops.quantize import RowCoding

# tile rows: (teams, weight rows to a team, programs to an SM)
_BLOCKING = {32: (1, 128, 2), 64: (1, 128, 2), 128: (2, 128, 1), 256: (2, 64, 1)}


@dataclass(frozen=True)
class HopperPlan(Problem):
    teams: int  # warpgroups that multiply; they share the tile's activations
    team_rows: int  # weight rows to a team
    stages: int
    columns: int  # of teams * team_rows; the last may be half empty
    split: int  # parts of K; if several, the next kernel adds their FP32 sums
    group: int  # tiles that cross the columns together, to share weights in L2
    hand_over: bool  # the next kernel may start early
    team_registers: int
    loader_registers: int


class HopperGemm(GroupedGemm):
    name = "hopper"

    def coding(self, width: int, dtype: torch.dtype) -> RowCoding:
        if self.activations.name == "fp8":
            return RowCoding(self.activations, torch.float8_e4m3fn, width, run=4, native=True)
        return RowCoding(self.activations, self.value_type(dtype), width, run=2, native=True)

    def encode(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return encode_weights(codes, scales, self.weights, window_for(self.activations))

    def tile_rows(self, rows_per_expert: float, shortest_k: int) -> int:
        if self.activations.name == "fp8" and rows_per_expert >= 256 and shortest_k >= 4096:
            return 256  # half the unpacking, which pays only when K is long
        return 16 if rows_per_expert <= 4 else 32 if rows_per_expert <= 16 else 64 if rows_per_expert <= 32 else 128

    def plan(self, problem: Problem, workload: Workload) -> Product:
        rows = problem.tile_rows
        teams, team_rows, per_sm, split = self._blocking(problem, workload)
        # An SM's 65536 registers are shared evenly at launch; then the loader gives up what it can.
        mean = 512 // (per_sm * (teams + 1)) // 8 * 8
        loader = 40 if rows * workload.operand.itemsize <= 64 else 56
        plan = HopperPlan(
            **vars(problem),
            teams=teams,
            team_rows=team_rows,
            stages=3 if rows <= 32 else 4,  # more are slower
            columns=-(problem.n // -(teams * team_rows)),
            split=split,
            group=1024 // rows if workload.rows_per_expert >= 512 and problem.n * problem.k > 2**25 else 1,
            hand_over=not workload.feeds_gemm or split > 1,  # a GEMM that starts beside another spreads badly
            team_registers=(mean * (teams + 1) - loader) // teams // 8 * 8,
            loader_registers=loader,
        )
        return Product(bind(hopper_gemm_kernel, plan, True, maxnreg=mean), per_sm * self.target.processors)

    def _blocking(self, problem: Problem, workload: Workload) -> tuple[int, int, int, int]:
        """Teams, their weight rows, programs to an SM, and parts of K."""
        if problem.tile_rows == 128 and workload.operand == torch.float16:
            return 2, 64, 1, 1  # converting the weights from BF16 takes registers that wider teams would spill
        if problem.tile_rows > 16:
            return *_BLOCKING[problem.tile_rows], 1
        work, processors = workload.tiles * problem.n // 64, self.target.processors
        if 4 * processors < work <= 6 * processors:  # one round of wide programs beats two of narrow ones
            return 1, 128, 3, 1
        split = min(4, 4 * processors // work, problem.k // 1280) if workload.may_split else 1
        return 1, 64, 4, max(1, split)
