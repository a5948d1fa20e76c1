"""The grouped GEMM on `mma.sync`, with one program for each unit of work.

Every warp both loads and multiplies. Asynchronous copies run several steps ahead, through a ring of stages in shared
memory. Gluon puts in the barriers around them. PLAN is a `GemmPlan`.
"""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from fp4_moe_kernels.gemm.base import GemmTensors
from fp4_moe_kernels.gemm.fragments import (
    allocate_weights,
    call_narrowest,
    copy_weights,
    input_pointers,
    load_factors,
    store_tile,
    unpack,
)
from fp4_moe_kernels.gemm.work import Work, locate, wait_for_tiles
from fp4_moe_kernels.ops.route import Routing


class Ring(NamedTuple):
    """Each stage has one step's input, codes and scales."""

    x: gl.shared_memory_descriptor
    codes: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor


@gluon.jit
def _load_step(
    ring: Ring,
    stage: gl.tensor,
    step: gl.tensor,
    tensors: GemmTensors,
    x_at: gl.tensor,
    row_exists: gl.tensor,
    work: Work,
    PLAN: gl.constexpr,
) -> None:
    """Start one group of copies. Past the last step the group is empty, so that groups can still be counted."""
    TILE: gl.constexpr = PLAN.tile
    if step < work.end_step:
        codes = ring.codes.index(stage)
        scales = ring.scales.index(stage)
        copy_weights(codes, scales, tensors, work.expert, work.strip * TILE.weight_rows, step, TILE.warps, PLAN)
        async_copy.async_copy_global_to_shared(ring.x.index(stage), x_at + step * 128, row_exists)
    async_copy.commit_group()


@gluon.jit
def _multiply_tile(
    tensors: GemmTensors, routing: Routing, work: Work, PAIRS: gl.constexpr, WARPS: gl.constexpr, PLAN: gl.constexpr
) -> None:
    """PAIRS sorted rows of one expert against a strip of its weight rows."""
    TILE: gl.constexpr = PLAN.tile
    ROWS: gl.constexpr = TILE.weight_rows
    # A short K needs fewer stages, and no loads in the loop. Triton 3.6 cannot compile a copy that is never reached.
    MOST_STEPS: gl.constexpr = triton.cdiv(PLAN.k // 128, TILE.split)
    STAGES: gl.constexpr = min(TILE.stages, MOST_STEPS)
    TYPE: gl.constexpr = tensors.x.dtype.element_ty
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1], [16, 8])
    X_OPERAND: gl.constexpr = gl.DotOperandLayout(1, SUMS, 32 // TYPE.primitive_bitwidth)
    # Runs of 16 bytes change places from row to row, so that `ldmatrix` meets each bank once.
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(128 // TYPE.primitive_bitwidth, 1, 8, [1, 0])
    x_stages = gl.allocate_shared_memory(TYPE, (STAGES, PAIRS, 128), SWIZZLED)
    codes, scales = allocate_weights(STAGES, ROWS, TYPE, PLAN)
    ring = Ring(x_stages, codes, scales)

    x_at, row_exists = input_pointers(tensors, routing, work, PAIRS, WARPS, PLAN)
    for ahead in gl.static_range(STAGES):
        _load_step(ring, ahead, work.start_step + ahead, tensors, x_at, row_exists, work, PLAN)
    weight_row = work.strip * ROWS
    sums = gl.zeros((ROWS, PAIRS), gl.float32, SUMS)
    factors = load_factors(tensors, routing, work, weight_row, sums, PLAN)
    stage = 0
    for step in range(work.start_step, work.end_step):
        async_copy.wait_group(STAGES - 1)
        weights = unpack(ring.codes.index(stage), ring.scales.index(stage), TYPE, SUMS)
        x = ring.x.index(stage).permute((1, 0)).load(X_OPERAND)
        sums = mma_v2(weights, x, sums)
        if MOST_STEPS > STAGES:
            _load_step(ring, stage, step + STAGES, tensors, x_at, row_exists, work, PLAN)
        else:
            async_copy.commit_group()
        stage = gl.where(stage == STAGES - 1, 0, stage + 1)
    store_tile(tensors, work, weight_row, sums, factors, PLAN)


@gluon.jit(do_not_specialize=["num_pairs"])
def mma_gemm_kernel(tensors: GemmTensors, routing: Routing, num_pairs: gl.tensor, PLAN: gl.constexpr) -> None:
    num_tiles = wait_for_tiles(routing, num_pairs, PLAN)
    if gl.program_id(0) < num_tiles * PLAN.strips * PLAN.tile.split:
        work = locate(gl.program_id(0), num_tiles, routing, PLAN)
        call_narrowest(_multiply_tile, (tensors, routing), work, PLAN.tile.warps, PLAN)
