"""Hopper's grouped GEMM: one persistent, warp-specialized kernel.

It is written in Gluon, Triton's explicit dialect, so that it waits for each product itself. In a plain
loop over `tl.dot`, Triton 3.6 and 3.8 unpack the next weights into registers that an unfinished wgmma
still reads.

A unit of work is (tile of pairs, column of weight rows, part of K). P is a `HopperPlan`.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from fp4_moe_kernels.gemm.base import finish_tile
from fp4_moe_kernels.gemm.hopper_unpack import weights_to_bf16, weights_to_fp8
from fp4_moe_kernels.ops.numerics import follow_previous_kernel
from fp4_moe_kernels.ops.route import local_expert, read_tile


@gluon.constexpr_function
def rows_layout(vector: int, width: int) -> Any:
    """Four warps over rows of `width` elements, `vector` elements to a thread."""
    lanes = width // vector
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.constexpr_function
def fragment_layout(rows: int, width: int) -> Any:
    """Rows as the tensor core deals them out; each of four lanes holds a quarter of its row."""
    registers = [[0, 1 << i] for i in range(width.bit_length() - 3)] + [[8, 0]] + [[64, 0]] * (rows == 128)
    lanes = [[0, width // 4], [0, width // 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [rows, width])


@gluon.jit
def locate(tiles_ptr: gl.tensor, map_ptr: gl.tensor, work: gl.tensor, tiles: gl.tensor, P: gl.constexpr) -> tuple:
    """A unit of work: its expert, sorted rows, column, part, and steps of 128 along K."""
    first, rest = work // (P.group * P.columns * P.split) * P.group, work % (P.group * P.columns * P.split)
    size = gl.minimum(P.group, tiles - first) if P.group > 1 else 1
    tile, column, part = first + rest % size, rest // size // P.split, rest // size % P.split
    k, k_end = P.k // 128 * part // P.split, P.k // 128 * (part + 1) // P.split
    if P.direct:  # tiles_ptr holds the top-k ids
        expert, start, end = local_expert(gl.load(tiles_ptr + tile), map_ptr, P), tile, tile + 1
        follow_previous_kernel(P.hand_over, True)
        ok = expert < P.experts.local
        expert, k_end = gl.where(ok, expert, 0), gl.where(ok, k_end, k)
    else:
        expert, start, end = read_tile(tiles_ptr, tile)
    return expert, start, end, column, part, k, k_end


@gluon.jit
def input_rows(pair_of_row_ptr: gl.tensor, row: gl.tensor, end: gl.tensor, P: gl.constexpr) -> gl.tensor:
    """The first GEMM reads each pair's token; the second reads sorted rows."""
    if P.activation is None:
        return row
    else:
        return (row if P.direct else gl.load(pair_of_row_ptr + row, row < end, 0)) // P.experts.top_k


@gluon.jit
def copy_panels(
    buffer: gl.shared_memory_descriptor, source_ptr: gl.tensor, panel: gl.tensor, K: gl.constexpr, VECTOR: gl.constexpr
) -> None:
    WIDTH: gl.constexpr = buffer.shape[1]
    L: gl.constexpr = rows_layout(VECTOR, WIDTH)
    r, c = gl.arange(0, buffer.shape[0], gl.SliceLayout(1, L)), gl.arange(0, WIDTH, gl.SliceLayout(0, L))
    at = (r // 64 * (K // 128 * 64) + r % 64)[:, None] * WIDTH + c[None, :]
    source_ptr = source_ptr.to(gl.pointer_type(buffer.dtype))
    async_copy.async_copy_global_to_shared(buffer, source_ptr + panel * (64 * WIDTH) + at)


@gluon.jit
def load(
    ring: gl.tuple, x_ptr: gl.tensor, codes_ptr: gl.tensor, scales_ptr: gl.tensor, pair_of_row_ptr: gl.tensor,
    tiles_ptr: gl.tensor, map_ptr: gl.tensor, tiles: gl.tensor, P: gl.constexpr,
) -> None:  # fmt: skip
    """The loader fills a ring in shared memory, running ahead of the teams from tile to tile."""
    xs, ws, ss, full, empty = ring
    L: gl.constexpr = rows_layout(128 // xs.dtype.primitive_bitwidth, 128)
    step = 0
    for work in range(gl.program_id(0), tiles * P.columns * P.split, gl.num_programs(0)):
        expert, start, end, column, _, k_start, k_end = locate(tiles_ptr, map_ptr, work, tiles, P)
        row = start + gl.arange(0, P.tile_rows, gl.SliceLayout(1, L))
        source = input_rows(pair_of_row_ptr, row, end, P)
        x_at = x_ptr + source[:, None].to(gl.int64) * P.k + gl.arange(0, 128, gl.SliceLayout(0, L))[None, :]
        for k in range(k_start, k_end):
            slot = step % P.stages
            mbarrier.wait(empty.index(slot), step // P.stages & 1 ^ 1)
            for team in gl.static_range(gl.constexpr(P.teams)):
                n = gl.minimum((column * P.teams + team) * P.team_rows, P.n - P.team_rows)
                panel = (expert.to(gl.int64) * (P.n // 64) + n // 64) * (P.k // 128) + k
                copy_panels(ws.index(slot * P.teams + team), codes_ptr, panel, P.k, ws.shape[2] // 4)
                copy_panels(ss.index(slot * P.teams + team), scales_ptr, panel, P.k, ss.shape[2])
            async_copy.async_copy_global_to_shared(xs.index(slot), x_at + k * 128, (row < end)[:, None])
            async_copy.mbarrier_arrive(full.index(slot), increment_count=False)
            step += 1


@gluon.jit
def unpack(
    w: gl.shared_memory_descriptor, s: gl.shared_memory_descriptor, TYPE: gl.constexpr, MMA: gl.constexpr
) -> gl.tensor:
    """A team's weights for one step, from shared memory to the tensor core's operand registers."""
    BN: gl.constexpr = w.shape[0]
    G: gl.constexpr = 128 // s.shape[1]
    RUN: gl.constexpr = w.shape[1] // 16  # values to a register
    w = w.load(fragment_layout(BN, 16 * RUN))
    s = s.load(gl.SliceLayout(2, w.reshape(BN, 128 // G, G * RUN // 8).type.layout)).to(gl.uint32)
    a = weights_to_fp8(w, s, BN, G) if RUN == 4 else weights_to_bf16(w, s, BN, G)
    if TYPE.is_fp16():  # exact for every NVFP4 row, and for MXFP4 scales within 2^24 of their row's largest
        a = a.to(gl.float32).to(TYPE)
    return gl.convert_layout(a, gl.DotOperandLayout(0, MMA, RUN), assert_trivial=True)


@gluon.jit
def tile_product(
    ring: gl.tuple, x_scales_ptr: gl.tensor, row_scales_ptr: gl.tensor, bias_ptr: gl.tensor, y_ptr: gl.tensor,
    pair_of_row_ptr: gl.tensor, step: gl.tensor, steps: gl.tensor, expert: gl.tensor, start: gl.tensor,
    end: gl.tensor, n: gl.tensor, part: gl.tensor, TEAM: gl.constexpr, BM: gl.constexpr, P: gl.constexpr,
) -> None:  # fmt: skip
    """BM sorted rows of one expert against a team's weight rows, which are the left operand."""
    xs, ws, ss, full, empty = ring
    BN: gl.constexpr = P.team_rows
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BM, 256 // xs.dtype.primitive_bitwidth])
    first, lanes = expert * P.n + gl.minimum(n, P.n - BN), gl.arange(0, BN, gl.SliceLayout(1, MMA))
    row_scale = gl.load(row_scales_ptr + first + lanes)
    if bias_ptr is not None:
        bias = gl.load(bias_ptr + first + lanes, part == 0, 0.0)
    if x_scales_ptr is not None:
        ROWS: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0]) if BM > 16 else gl.SliceLayout(0, MMA)
        row = start + gl.arange(0, BM, ROWS)
        x_scale = gl.load(x_scales_ptr + input_rows(pair_of_row_ptr, row, end, P), row < end)
    acc = gl.zeros((BN, BM), gl.float32, MMA)
    for k in range(steps):
        slot = (step + k) % P.stages
        mbarrier.wait(full.index(slot), (step + k) // P.stages & 1)
        hopper.fence_async_shared()
        a = unpack(ws.index(slot * P.teams + TEAM), ss.index(slot * P.teams + TEAM), xs.dtype, MMA)
        acc = hopper.warpgroup_mma(a, xs.index(slot).slice(0, BM).permute((1, 0)), acc)
        mbarrier.arrive(empty.index(slot))
    acc *= row_scale[:, None]
    if x_scales_ptr is not None:
        acc *= gl.convert_layout(x_scale, gl.SliceLayout(0, MMA))[None, :]
    if bias_ptr is not None:
        acc += bias.to(gl.float32)[:, None]
    y = finish_tile(acc, P, True).to(y_ptr.dtype.element_ty)
    if P.split == 1 and not P.direct:  # worth a pass through shared memory for 16-byte stores
        y = gl.convert_layout(y, rows_layout(8, y.shape[1]))
    SHRINK: gl.constexpr = BN // y.shape[1]
    i = gl.arange(0, BM, gl.SliceLayout(1, y.type.layout))[:, None]
    j = gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))[None, :]
    y_ptr += gl.multiple_of(((start.to(gl.int64) * P.split + part) * P.n + n) // SHRINK, 16)
    gl.store(y_ptr + (i * (P.split * P.n // SHRINK) + j), y, i < gl.where(n < P.n, end - start, 0))


@gluon.jit
def multiply(
    ring: gl.tuple, x_scales_ptr: gl.tensor, row_scales_ptr: gl.tensor, bias_ptr: gl.tensor, y_ptr: gl.tensor,
    pair_of_row_ptr: gl.tensor, tiles_ptr: gl.tensor, map_ptr: gl.tensor, tiles: gl.tensor,
    TEAM: gl.constexpr, P: gl.constexpr,
) -> None:  # fmt: skip
    """While one team unpacks weights or stores a tile, another has the tensor cores."""
    step = 0
    for work in range(gl.program_id(0), tiles * P.columns * P.split, gl.num_programs(0)):
        expert, start, end, column, part, k_start, k_end = locate(tiles_ptr, map_ptr, work, tiles, P)
        n = (column * P.teams + TEAM) * P.team_rows
        args = (
            ring, x_scales_ptr, row_scales_ptr, bias_ptr, y_ptr, pair_of_row_ptr,
            step, k_end - k_start, expert, start, end, n, part,
        )  # fmt: skip
        # An expert's last tile runs at half or quarter width when its rows fit.
        if P.tile_rows == 16:
            tile_product(*args, TEAM, 16, P)
        elif end - start > P.tile_rows // 2:
            tile_product(*args, TEAM, P.tile_rows, P)
        elif P.tile_rows == 32:
            tile_product(*args, TEAM, 16, P)
        elif end - start > P.tile_rows // 4:
            tile_product(*args, TEAM, P.tile_rows // 2, P)
        else:
            tile_product(*args, TEAM, P.tile_rows // 4, P)
        step += k_end - k_start


@gluon.jit(do_not_specialize=["pairs"])
def hopper_gemm_kernel(
    x_ptr: gl.tensor, _x_blocks_ptr: gl.tensor, x_scales_ptr: gl.tensor, codes_ptr: gl.tensor, scales_ptr: gl.tensor,
    row_scales_ptr: gl.tensor, bias_ptr: gl.tensor, y_ptr: gl.tensor, pair_of_row_ptr: gl.tensor,
    tiles_ptr: gl.tensor, map_ptr: gl.tensor, pairs: gl.tensor, P: gl.constexpr,
) -> None:  # fmt: skip
    T: gl.constexpr = x_ptr.dtype.element_ty
    WORD: gl.constexpr = gl.uint8 if T.is_fp8() else gl.uint16
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    SLOTS: gl.constexpr = P.stages * P.teams
    xs = gl.allocate_shared_memory(T, (P.stages, P.tile_rows, 128), gl.NVMMASharedLayout(128, T.primitive_bitwidth))
    ws = gl.allocate_shared_memory(WORD, (SLOTS, P.team_rows, 512 // T.primitive_bitwidth), PLAIN)
    ss = gl.allocate_shared_memory(gl.uint8, (SLOTS, P.team_rows, 128 // P.block), PLAIN)
    full = gl.allocate_shared_memory(gl.int64, (P.stages, 1), mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, (P.stages, 1), mbarrier.MBarrierLayout())
    for i in gl.static_range(gl.constexpr(P.stages)):
        mbarrier.init(full.index(i), 128)  # each thread of the loader arrives
        mbarrier.init(empty.index(i), P.teams)
    if not P.direct:
        follow_previous_kernel(P.hand_over, True)
    ring, tiles = (xs, ws, ss, full, empty), pairs if P.direct else gl.load(tiles_ptr)
    # Triton turns the constants of a tuple into tensors when it is assigned, so these stay spelled out.
    if P.teams == 1:
        gl.warp_specialize([
            (multiply, (ring, x_scales_ptr, row_scales_ptr, bias_ptr, y_ptr, pair_of_row_ptr, tiles_ptr,
                        map_ptr, tiles, 0, P)),
            (load, (ring, x_ptr, codes_ptr, scales_ptr, pair_of_row_ptr, tiles_ptr, map_ptr, tiles, P)),
        ], [4], [P.loader_registers])  # fmt: skip
    else:
        gl.warp_specialize([
            (multiply, (ring, x_scales_ptr, row_scales_ptr, bias_ptr, y_ptr, pair_of_row_ptr, tiles_ptr,
                        map_ptr, tiles, 0, P)),
            (multiply, (ring, x_scales_ptr, row_scales_ptr, bias_ptr, y_ptr, pair_of_row_ptr, tiles_ptr,
                        map_ptr, tiles, 1, P)),
            (load, (ring, x_ptr, codes_ptr, scales_ptr, pair_of_row_ptr, tiles_ptr, map_ptr, tiles, P)),
        ], [4, 4], [P.team_registers, P.loader_registers])  # fmt: skip
