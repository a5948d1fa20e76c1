"""Hopper's grouped GEMM: one persistent, warp-specialized kernel.

One warpgroup, the loader, fills a ring of stages in shared memory. One or two others multiply: they share the tile's
input, and each has its own weight rows.

It is written in Gluon, Triton's explicit dialect, so that it waits for each product itself. In a plain
loop over `tl.dot`, Triton 3.6 and 3.8 unpack the next weights into registers that an unfinished wgmma
still reads. PLAN is a `HopperPlan`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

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

WARPGROUP = gl.constexpr(4)  # warps


class Ring(NamedTuple):
    """Each stage has one step's input, and codes and scales for each warpgroup that multiplies.

    The loader completes a stage's `full` barrier, and the others complete its `empty` one.
    """

    x: gl.shared_memory_descriptor
    codes: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def _load(ring: Ring, tensors: GemmTensors, routing: Routing, num_tiles: gl.tensor, PLAN: gl.constexpr) -> None:
    """The loader runs ahead of the others, from one unit of work to the next."""
    TILE: gl.constexpr = PLAN.tile
    ROWS: gl.constexpr = PLAN.warpgroup_rows
    steps_done = 0
    for unit in range(gl.program_id(0), num_tiles * PLAN.strips * TILE.split, gl.num_programs(0)):
        work = locate(unit, num_tiles, routing, PLAN)
        x_at, row_exists = input_pointers(tensors, routing, work, TILE.pairs, WARPGROUP, PLAN)
        for step in range(work.start_step, work.end_step):
            stage = steps_done % TILE.stages
            mbarrier.wait(ring.empty.index(stage), steps_done // TILE.stages & 1 ^ 1)
            for warpgroup in gl.static_range(gl.constexpr(PLAN.warpgroups)):
                weight_row = gl.minimum((work.strip * PLAN.warpgroups + warpgroup) * ROWS, PLAN.n - ROWS)
                codes = ring.codes.index(stage * PLAN.warpgroups + warpgroup)
                scales = ring.scales.index(stage * PLAN.warpgroups + warpgroup)
                copy_weights(codes, scales, tensors, work.expert, weight_row, step, WARPGROUP, PLAN)
            async_copy.async_copy_global_to_shared(ring.x.index(stage), x_at + step * 128, row_exists)
            async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)
            steps_done += 1


@gluon.jit
def _multiply_tile(
    ring: Ring,
    tensors: GemmTensors,
    routing: Routing,
    steps_done: gl.tensor,
    work: Work,
    PAIRS: gl.constexpr,
    INDEX: gl.constexpr,
    PLAN: gl.constexpr,
) -> None:
    """PAIRS sorted rows of one expert against the weight rows of warpgroup INDEX."""
    STAGES: gl.constexpr = PLAN.tile.stages
    ROWS: gl.constexpr = PLAN.warpgroup_rows
    TYPE: gl.constexpr = ring.x.dtype
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PAIRS, 256 // TYPE.primitive_bitwidth])
    weight_row = (work.strip * PLAN.warpgroups + INDEX) * ROWS
    sums = gl.zeros((ROWS, PAIRS), gl.float32, SUMS)
    factors = load_factors(tensors, routing, work, weight_row, sums, PLAN)
    for step in range(work.end_step - work.start_step):
        stage = (steps_done + step) % STAGES
        mbarrier.wait(ring.full.index(stage), (steps_done + step) // STAGES & 1)
        hopper.fence_async_shared()
        own = stage * PLAN.warpgroups + INDEX
        weights = unpack(ring.codes.index(own), ring.scales.index(own), TYPE, SUMS)
        sums = hopper.warpgroup_mma(weights, ring.x.index(stage).slice(0, PAIRS).permute((1, 0)), sums)
        mbarrier.arrive(ring.empty.index(stage))
    store_tile(tensors, work, weight_row, sums, factors, PLAN)


@gluon.jit
def _multiply(
    ring: Ring, tensors: GemmTensors, routing: Routing, num_tiles: gl.tensor, INDEX: gl.constexpr, PLAN: gl.constexpr
) -> None:
    """While one warpgroup unpacks weights or stores a tile, another has the tensor cores."""
    steps_done = 0
    for unit in range(gl.program_id(0), num_tiles * PLAN.strips * PLAN.tile.split, gl.num_programs(0)):
        work = locate(unit, num_tiles, routing, PLAN)
        call_narrowest(_multiply_tile, (ring, tensors, routing, steps_done), work, INDEX, PLAN)
        steps_done += work.end_step - work.start_step


@gluon.jit(do_not_specialize=["num_pairs"])
def hopper_gemm_kernel(tensors: GemmTensors, routing: Routing, num_pairs: gl.tensor, PLAN: gl.constexpr) -> None:
    TYPE: gl.constexpr = tensors.x.dtype.element_ty
    STAGES: gl.constexpr = PLAN.tile.stages
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, TYPE.primitive_bitwidth)
    x = gl.allocate_shared_memory(TYPE, (STAGES, PLAN.tile.pairs, 128), SWIZZLED)
    codes, scales = allocate_weights(STAGES * PLAN.warpgroups, PLAN.warpgroup_rows, TYPE, PLAN)
    full = gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 32 * WARPGROUP)  # each thread of the loader arrives
        mbarrier.init(empty.index(stage), PLAN.warpgroups)
    ring = Ring(x, codes, scales, full, empty)
    num_tiles = wait_for_tiles(routing, num_pairs, PLAN)
    # Triton turns the constants of a tuple into tensors when it is assigned, so these stay spelled out.
    if PLAN.warpgroups == 1:
        gl.warp_specialize(
            [
                (_multiply, (ring, tensors, routing, num_tiles, 0, PLAN)),
                (_load, (ring, tensors, routing, num_tiles, PLAN)),
            ],
            worker_num_warps=[WARPGROUP],
            worker_num_regs=[PLAN.loader_registers],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (ring, tensors, routing, num_tiles, 0, PLAN)),
                (_multiply, (ring, tensors, routing, num_tiles, 1, PLAN)),
                (_load, (ring, tensors, routing, num_tiles, PLAN)),
            ],
            worker_num_warps=[WARPGROUP, WARPGROUP],
            worker_num_regs=[PLAN.multiplier_registers, PLAN.loader_registers],
        )
