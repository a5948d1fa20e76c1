"""The grouped GEMM on `tcgen05.mma`, with one program for each unit of work.

Codes and scales go from global to shared memory by asynchronous copies, several steps ahead, and the tensor core takes
them from there. Its sums stay in tensor memory until the last step. PLAN is a `Tcgen05Plan`.

The waits are in the order that Triton gives a pipelined `tl.dot_scaled`. It gives that only to a product of FP4 by FP4
with 128 pairs or more: for any other, weights or scales pass through registers.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.blackwell import async_copy, mbarrier

from fp4_moe_kernels.formats.spec import Format
from fp4_moe_kernels.gemm.base import GemmPlan, GemmTensors
from fp4_moe_kernels.gemm.fragments import call_narrowest, load_factors, rows_layout, store_tile
from fp4_moe_kernels.gemm.work import Work, input_rows, locate, wait_for_tiles
from fp4_moe_kernels.ops.route import Routing

LANES = gl.constexpr(128)  # of tensor memory. Each holds one weight row's sums


@dataclass(frozen=True)
class Tcgen05Plan(GemmPlan):
    input_format: Format

    @property
    def x_per_byte(self) -> int:
        assert self.input_format.element is not None
        return 8 // self.input_format.element.bits


class Ring(NamedTuple):
    """Each stage has one step's operands, as the tensor core reads them."""

    codes: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    x: gl.shared_memory_descriptor
    x_scales: gl.shared_memory_descriptor


class Rows(NamedTuple):
    """at: pointers to the first step of a tile's input, [pairs, bytes]. exist: which rows do, [pairs, 1]."""

    at: gl.tensor
    exist: gl.tensor


class Sources(NamedTuple):
    """Where each part of a `Ring` finds its first step. A step of the weights' codes or scales is one run of bytes."""

    codes: gl.tensor
    scales: gl.tensor
    x: Rows
    x_scales: Rows


@gluon.constexpr_function
def _interleaved_layout(rows: int, blocks: int) -> Any:
    """`interleaved_offset`: the row and the block that each bit of an offset stands for."""
    within_tile = [[0, 1], [0, 2], [32, 0], [64, 0], [1, 0], [2, 0], [4, 0], [8, 0], [16, 0]]
    across = [[0, block] for block in (4, 8) if block < blocks]
    down = [[128, 0]] if rows > 128 else []
    return gl.SharedLinearLayout(within_tile + across + down, alignment=128)


@gluon.constexpr_function
def _flat_layout(size: int) -> Any:
    return gl.SharedLinearLayout([[1 << bit] for bit in range(size.bit_length() - 1)], alignment=128)


@gluon.constexpr_function
def _sums_layout(pairs: int, warps: int) -> Any:
    """How `tcgen05.ld.16x256b` deals out [lanes, pairs]. Warps w and w + 4 reach only the 32 lanes from 32w on."""
    further_pairs = [[0, 1 << bit] for bit in range(3, pairs.bit_length() - 1)]
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [8, 0], *further_pairs] + ([[16, 0]] if warps == 4 else []),
        lane_bases=[[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[32, 0], [64, 0]] + ([[16, 0]] if warps == 8 else []),
        block_bases=[],
        shape=[128, pairs],
    )


@gluon.jit
def _allocate_ring(STAGES: gl.constexpr, PAIRS: gl.constexpr, PLAN: gl.constexpr) -> Ring:
    STEP: gl.constexpr = PLAN.tile.step
    BLOCKS: gl.constexpr = STEP // PLAN.block
    X_BYTES: gl.constexpr = STEP // PLAN.x_per_byte
    X_TYPE: gl.constexpr = gl.uint8 if PLAN.x_per_byte == 2 else gl.float8e4nv
    SCALE_TYPE: gl.constexpr = gl.float8e4nv if PLAN.block == 16 else gl.uint8
    SCALE_ROWS: gl.constexpr = max(PAIRS, 128)  # `tcgen05.cp` moves whole tiles. A narrower product reads their start
    # Beside FP8, the tensor core wants a gap of 8 bytes after every 8 bytes of FP4.
    CODES: gl.constexpr = gl.NVMMASharedLayout(X_BYTES, 8, fp4_padded=PLAN.x_per_byte == 1)
    return Ring(
        gl.allocate_shared_memory(gl.uint8, (STAGES, LANES, STEP // 2), CODES),
        gl.allocate_shared_memory(SCALE_TYPE, (STAGES, LANES * BLOCKS), _flat_layout(LANES * BLOCKS)),
        gl.allocate_shared_memory(X_TYPE, (STAGES, PAIRS, X_BYTES), gl.NVMMASharedLayout(X_BYTES, 8)),
        gl.allocate_shared_memory(SCALE_TYPE, (STAGES, SCALE_ROWS, BLOCKS), _interleaved_layout(SCALE_ROWS, BLOCKS)),
    )


@gluon.jit
def _input_rows(
    ptr: gl.tensor,
    routing: Routing,
    work: Work,
    PAIRS: gl.constexpr,
    PER_BYTE: gl.constexpr,
    VECTOR: gl.constexpr,
    PLAN: gl.constexpr,
) -> Rows:
    """Of a matrix that has a byte for PER_BYTE columns. Each copy takes VECTOR bytes."""
    TILE: gl.constexpr = PLAN.tile
    BYTES: gl.constexpr = TILE.step // PER_BYTE
    LAYOUT: gl.constexpr = rows_layout(VECTOR, BYTES, TILE.warps)
    row = work.start_row + gl.arange(0, PAIRS, gl.SliceLayout(1, LAYOUT))
    first = input_rows(row, work, routing, PLAN).to(gl.int64) * (PLAN.k // PER_BYTE)
    byte = gl.arange(0, BYTES, gl.SliceLayout(0, LAYOUT))
    return Rows(ptr + first[:, None] + byte[None, :], (row < work.end_row)[:, None])


@gluon.jit
def _find_sources(ring: Ring, tensors: GemmTensors, routing: Routing, work: Work, PLAN: gl.constexpr) -> Sources:
    TILE: gl.constexpr = PLAN.tile
    PAIRS: gl.constexpr = ring.x.shape[1]
    BYTES: gl.constexpr = ring.codes.shape[2]
    strip = work.expert.to(gl.int64) * PLAN.strips + work.strip
    LAYOUT: gl.constexpr = rows_layout(8 * PLAN.x_per_byte, BYTES, TILE.warps)
    row = gl.arange(0, LANES, gl.SliceLayout(1, LAYOUT))[:, None]
    byte = gl.arange(0, BYTES, gl.SliceLayout(0, LAYOUT))[None, :]
    scale = gl.arange(0, ring.scales.shape[1], gl.BlockedLayout([16], [32], [TILE.warps], [0]))
    return Sources(
        tensors.codes + strip * (LANES * PLAN.k // 2) + (byte // 64 * (LANES * 64) + row * 64 + byte % 64),
        tensors.scales + strip * (LANES * PLAN.k // PLAN.block) + scale,
        _input_rows(tensors.x, routing, work, PAIRS, PLAN.x_per_byte, 16, PLAN),
        # Four scales of a row lie side by side here as in the interleaved layout, so the copy itself interleaves.
        _input_rows(tensors.x_block_scales, routing, work, PAIRS, PLAN.block, 4, PLAN),
    )


@gluon.jit
def _copy(buffer: gl.shared_memory_descriptor, at: gl.tensor, mask: gl.tensor = None) -> None:
    async_copy.async_copy_global_to_shared(buffer, at.to(gl.pointer_type(buffer.dtype), bitcast=True), mask)


@gluon.jit
def _load_step(ring: Ring, stage: gl.tensor, step: gl.tensor, sources: Sources, work: Work) -> None:
    """Start one group of copies. Past the last step the group is empty, so that groups can still be counted."""
    x = sources.x
    x_scales = sources.x_scales
    if step < work.end_step:
        _copy(ring.codes.index(stage), sources.codes + step * sources.codes.numel)
        _copy(ring.scales.index(stage), sources.scales + step * sources.scales.numel)
        _copy(ring.x.index(stage), x.at + step * x.at.shape[1], x.exist)
        used_rows = ring.x_scales.index(stage).slice(0, x.at.shape[0])
        _copy(used_rows, x_scales.at + step * x_scales.at.shape[1], x_scales.exist)
    async_copy.commit_group()


@gluon.jit
def _to_tensor_memory(scales: gl.shared_memory_descriptor) -> blackwell.tensor_memory_descriptor:
    copy = blackwell.allocate_tensor_memory(scales.dtype, scales.shape, blackwell.TensorMemoryScalesLayout())
    blackwell.tcgen05_copy(scales, copy)
    return copy


@gluon.jit
def _start_product(
    ring: Ring, stage: gl.tensor, sums: blackwell.tensor_memory_descriptor, done: gl.shared_memory_descriptor
) -> None:
    """Add a stage's product to `sums`, and then end a phase of `done`. The tensor core takes its orders in turn."""
    BLOCKS: gl.constexpr = ring.x_scales.shape[2]
    X_TYPE: gl.constexpr = "e4m3" if ring.x.dtype.is_fp8() else "e2m1"
    tiles = ring.scales.index(stage).reshape((BLOCKS // 4, 32, 4, 4))
    scales = _to_tensor_memory(tiles.permute((2, 1, 0, 3)).reshape((LANES, BLOCKS)))
    x_scales = _to_tensor_memory(ring.x_scales.index(stage))
    x = ring.x.index(stage).permute((1, 0))
    blackwell.tcgen05_mma_scaled(ring.codes.index(stage), x, sums, scales, x_scales, "e2m1", X_TYPE, mbarriers=[done])


@gluon.jit
def _wait_for_product(done: gl.shared_memory_descriptor, step: gl.tensor) -> None:
    mbarrier.wait(done.index(step & 1), step >> 1 & 1, pred=step >= 0)


@gluon.jit
def _add_products(
    sums: blackwell.tensor_memory_descriptor, ring: Ring, sources: Sources, work: Work, AHEAD: gl.constexpr
) -> None:
    """The main loop. The first AHEAD steps are being loaded; if that is all the stages, there are no further steps."""
    STAGES: gl.constexpr = ring.x.shape[0]
    # Two products are under way at once, so even and odd steps each have a barrier.
    done = gl.allocate_shared_memory(gl.int64, (2, 1), mbarrier.MBarrierLayout())
    for parity in gl.static_range(2):
        mbarrier.init(done.index(parity), count=1)
    steps = work.end_step - work.start_step
    for step in range(steps):
        async_copy.wait_group(AHEAD - 1)
        blackwell.fence_async_shared()
        _start_product(ring, step % STAGES, sums, done.index(step & 1))
        _wait_for_product(done, step - 1)
        if AHEAD < STAGES:  # into the stage which that product has read
            _load_step(ring, (step + AHEAD) % STAGES, work.start_step + step + AHEAD, sources, work)
        else:
            async_copy.commit_group()
    _wait_for_product(done, steps - 1)
    for part in gl.static_range(len(ring)):  # Triton does not know that the last product read them until now
        ring[part]._keep_alive()
    for parity in gl.static_range(2):
        mbarrier.invalidate(done.index(parity))


@gluon.jit
def _multiply_tile(
    tensors: GemmTensors, routing: Routing, work: Work, PAIRS: gl.constexpr, WARPS: gl.constexpr, PLAN: gl.constexpr
) -> None:
    """PAIRS sorted rows of one expert against a strip of its weight rows."""
    TILE: gl.constexpr = PLAN.tile
    # A short K is loaded all at once, into as few stages as it needs.
    MOST_STEPS: gl.constexpr = triton.cdiv(PLAN.k // TILE.step, TILE.split)
    STAGES: gl.constexpr = min(TILE.stages, MOST_STEPS)
    AHEAD: gl.constexpr = STAGES if MOST_STEPS == STAGES else STAGES - 1
    ring = _allocate_ring(STAGES, PAIRS, PLAN)
    sources = _find_sources(ring, tensors, routing, work, PLAN)
    for ahead in gl.static_range(AHEAD):
        _load_step(ring, ahead, work.start_step + ahead, sources, work)

    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1], [16, 8])
    BY_LANE: gl.constexpr = _sums_layout(PAIRS, WARPS)
    weight_row = work.strip * LANES
    factors = load_factors(tensors, routing, work, weight_row, gl.zeros((LANES, PAIRS), gl.float32, SUMS), PLAN)
    sums = blackwell.allocate_tensor_memory(gl.float32, (LANES, PAIRS), blackwell.TensorMemoryLayout((LANES, PAIRS), 1))
    sums.store(gl.zeros((LANES, PAIRS), gl.float32, BY_LANE))
    _add_products(sums, ring, sources, work, AHEAD)

    # This undoes the order of `to_lanes`, and moves nothing.
    by_row = sums.load(BY_LANE).reshape(4, 2, 16, PAIRS).permute(1, 0, 2, 3).reshape(LANES, PAIRS)
    store_tile(tensors, work, weight_row, gl.convert_layout(by_row, SUMS, assert_trivial=True), factors, PLAN)


@gluon.jit(do_not_specialize=["num_pairs"])
def tcgen05_gemm_kernel(tensors: GemmTensors, routing: Routing, num_pairs: gl.tensor, PLAN: gl.constexpr) -> None:
    num_tiles = wait_for_tiles(routing, num_pairs, PLAN)
    if gl.program_id(0) < num_tiles * PLAN.strips * PLAN.tile.split:
        work = locate(gl.program_id(0), num_tiles, routing, PLAN)
        call_narrowest(_multiply_tile, (tensors, routing), work, PLAN.tile.warps, PLAN)
