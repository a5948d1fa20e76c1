"""Gluon code that the Hopper and `mma.sync` GEMMs share: weights on their way to the tensor core, and sums from it.

Weights are the left operand. The warps that multiply stand one above the other, 16 weight rows to each and then
round again, so each weight is unpacked once. PLAN is a `GemmPlan`, and SUMS is the layout of the accumulator.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fp4_moe_kernels.gemm.base import GemmTensors
from fp4_moe_kernels.gemm.unpacking import weights_to_16_bits, weights_to_fp8
from fp4_moe_kernels.gemm.work import Work, finish_tile, input_rows
from fp4_moe_kernels.ops.route import Routing


@gluon.constexpr_function
def rows_layout(vector: int, width: int, warps: int) -> Any:
    """Warps over rows of `width` elements, `vector` elements to a thread."""
    lanes = width // vector
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.constexpr_function
def fragment_layout(rows: int, width: int, warps: int) -> Any:
    """Rows as the tensor core deals them out; each of four lanes holds a quarter of its row."""
    powers = [1 << i for i in range(9)]
    along_row = [[0, column] for column in powers if column < width // 4]
    further_rows = [[row, 0] for row in powers if 16 * warps <= row < rows]
    return gl.DistributedLinearLayout(
        reg_bases=along_row + [[8, 0]] + further_rows,
        lane_bases=[[0, width // 4], [0, width // 2], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16 * warp, 0] for warp in powers if warp < warps],
        block_bases=[],
        shape=[rows, width],
    )


@gluon.jit
def allocate_weights(STAGES: gl.constexpr, ROWS: gl.constexpr, TYPE: gl.constexpr, PLAN: gl.constexpr) -> tuple:
    """Shared memory for the codes and the scales of so many steps, as `unpack` takes them to multiply in TYPE."""
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    UNIT: gl.constexpr = gl.uint8 if TYPE.is_fp8() else gl.uint16
    codes = gl.allocate_shared_memory(UNIT, (STAGES, ROWS, 512 // UNIT.primitive_bitwidth), PLAIN)
    scales = gl.allocate_shared_memory(gl.uint8, (STAGES, ROWS, 128 // PLAN.block), PLAIN)
    return codes, scales


@gluon.jit
def _copy_panels(
    buffer: gl.shared_memory_descriptor,
    source_ptr: gl.tensor,
    panel: gl.tensor,
    VECTOR: gl.constexpr,
    WARPS: gl.constexpr,
    PLAN: gl.constexpr,
) -> None:
    """Start filling `buffer` from this panel and from those under it."""
    WIDTH: gl.constexpr = buffer.shape[1]
    LAYOUT: gl.constexpr = rows_layout(VECTOR, WIDTH, WARPS)
    row = gl.arange(0, buffer.shape[0], gl.SliceLayout(1, LAYOUT))
    column = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    at = (row // 64 * (PLAN.k // 128 * 64) + row % 64)[:, None] * WIDTH + column[None, :]
    source_ptr = source_ptr.to(gl.pointer_type(buffer.dtype))
    async_copy.async_copy_global_to_shared(buffer, source_ptr + panel * (64 * WIDTH) + at)


@gluon.jit
def copy_weights(
    codes: gl.shared_memory_descriptor,
    scales: gl.shared_memory_descriptor,
    tensors: GemmTensors,
    expert: gl.tensor,
    weight_row: gl.tensor,
    step: gl.tensor,
    WARPS: gl.constexpr,
    PLAN: gl.constexpr,
) -> None:
    """Start copying one step of an expert's weights, from `weight_row` on, to shared memory."""
    panel = (expert.to(gl.int64) * (PLAN.n // 64) + weight_row // 64) * (PLAN.k // 128) + step
    _copy_panels(codes, tensors.codes, panel, codes.shape[1] // 4, WARPS, PLAN)
    _copy_panels(scales, tensors.scales, panel, scales.shape[1], WARPS, PLAN)


@gluon.jit
def input_pointers(
    tensors: GemmTensors, routing: Routing, work: Work, PAIRS: gl.constexpr, WARPS: gl.constexpr, PLAN: gl.constexpr
) -> tuple:
    """The first step of a tile's input, as pointers [PAIRS, 128]; and which of its rows exist, [PAIRS, 1]."""
    LAYOUT: gl.constexpr = rows_layout(128 // tensors.x.dtype.element_ty.primitive_bitwidth, 128, WARPS)
    row = work.start_row + gl.arange(0, PAIRS, gl.SliceLayout(1, LAYOUT))
    x_row = input_rows(row, work, routing, PLAN)
    column = gl.arange(0, 128, gl.SliceLayout(0, LAYOUT))
    return tensors.x + x_row[:, None].to(gl.int64) * PLAN.k + column[None, :], (row < work.end_row)[:, None]


@gluon.jit
def unpack(
    codes: gl.shared_memory_descriptor, scales: gl.shared_memory_descriptor, TYPE: gl.constexpr, SUMS: gl.constexpr
) -> gl.tensor:
    """One step's weights, from shared memory to the tensor core's operand registers, as TYPE [rows, 128]."""
    ROWS: gl.constexpr = codes.shape[0]
    UNITS: gl.constexpr = codes.shape[1]
    BLOCKS: gl.constexpr = scales.shape[1]
    own_codes = codes.load(fragment_layout(ROWS, UNITS, SUMS.warps_per_cta[0]))
    BY_BLOCK: gl.constexpr = own_codes.reshape(ROWS, BLOCKS, UNITS // BLOCKS).type.layout
    own_scales = scales.load(gl.SliceLayout(2, BY_BLOCK)).to(gl.uint32)
    if TYPE.is_fp8():
        weights = weights_to_fp8(own_codes, own_scales)
    else:
        weights = weights_to_16_bits(own_codes, own_scales, TYPE, HAS_BF16_MUL=SUMS.version[0] == 3)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 32 // TYPE.primitive_bitwidth)
    return gl.convert_layout(weights, OPERAND, assert_trivial=True)


class Factors(NamedTuple):
    """What turns a tile's sums into its result. Each is loaded before the main loop, and used after it."""

    row_scales: gl.tensor  # [weight rows]
    bias: gl.tensor  # [weight rows], or a scalar zero
    x_row_scales: gl.tensor  # [pairs], or a scalar one


@gluon.jit
def load_factors(
    tensors: GemmTensors,
    routing: Routing,
    work: Work,
    weight_row: gl.tensor,
    sums: gl.tensor,
    PLAN: gl.constexpr,
) -> Factors:
    """For `sums` [weight rows, pairs], whose first row is `weight_row` of the expert's."""
    SUMS: gl.constexpr = sums.type.layout
    ROWS: gl.constexpr = sums.shape[0]
    PAIRS: gl.constexpr = sums.shape[1]
    first = work.expert * PLAN.n + gl.minimum(weight_row, PLAN.n - ROWS)
    own_rows = gl.arange(0, ROWS, gl.SliceLayout(1, SUMS))
    row_scales = gl.load(tensors.row_scales + first + own_rows)
    bias = 0.0
    if tensors.bias is not None:
        bias = gl.load(tensors.bias + first + own_rows, mask=work.part == 0, other=0.0)
    x_row_scales = 1.0
    if tensors.x_row_scales is not None:
        # Of many pairs, each thread holds one scale through the loop, and not all that it will need.
        SPREAD: gl.constexpr = gl.BlockedLayout([1], [32], [SUMS.warps_per_cta[0]], [0])
        row = work.start_row + gl.arange(0, PAIRS, SPREAD if PAIRS > 16 else gl.SliceLayout(0, SUMS))
        x_row_scales = gl.load(tensors.x_row_scales + input_rows(row, work, routing, PLAN), mask=row < work.end_row)
    return Factors(row_scales, bias, x_row_scales)


@gluon.jit
def store_tile(
    tensors: GemmTensors, work: Work, weight_row: gl.tensor, sums: gl.tensor, factors: Factors, PLAN: gl.constexpr
) -> None:
    """Scale, activate and store `sums`, unless their weight rows lie past the matrix."""
    SUMS: gl.constexpr = sums.type.layout
    SPLIT: gl.constexpr = PLAN.tile.split
    sums *= factors.row_scales[:, None]
    if tensors.x_row_scales is not None:
        sums *= gl.convert_layout(factors.x_row_scales, gl.SliceLayout(0, SUMS))[None, :]
    if tensors.bias is not None:
        sums += factors.bias.to(gl.float32)[:, None]
    y = finish_tile(sums, PLAN).to(tensors.y.dtype.element_ty)
    if not PLAN.leaves_sums and not PLAN.direct:  # worth a pass through shared memory for 16-byte stores
        y = gl.convert_layout(y, rows_layout(8, y.shape[1], SUMS.warps_per_cta[0]))
    ROWS_TO_A_COLUMN: gl.constexpr = sums.shape[0] // y.shape[1]  # two, if gate and up became one
    row = gl.arange(0, y.shape[0], gl.SliceLayout(1, y.type.layout))[:, None]
    column = gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))[None, :]
    corner = ((work.start_row.to(gl.int64) * SPLIT + work.part) * PLAN.n + weight_row) // ROWS_TO_A_COLUMN
    y_at = tensors.y + gl.multiple_of(corner, 16) + (row * (SPLIT * PLAN.n // ROWS_TO_A_COLUMN) + column)
    gl.store(y_at, y, mask=row < gl.where(weight_row < PLAN.n, work.end_row - work.start_row, 0))


@gluon.jit
def call_narrowest(
    function: gl.constexpr, arguments: gl.tuple, work: Work, EXTRA: gl.constexpr, PLAN: gl.constexpr
) -> None:
    """Call `function(*arguments, work, PAIRS, EXTRA, PLAN)`, where PAIRS is a whole tile, or less if the rows fit.

    An expert's last tile thus runs at half or quarter width, down to 16 pairs.
    """
    PAIRS: gl.constexpr = PLAN.tile.pairs
    rows = work.end_row - work.start_row
    if PLAN.direct or PAIRS <= 16:
        function(*arguments, work, min(PAIRS, 16), EXTRA, PLAN)
    elif rows > PAIRS // 2:
        function(*arguments, work, PAIRS, EXTRA, PLAN)
    elif PAIRS == 32:
        function(*arguments, work, 16, EXTRA, PLAN)
    elif rows > PAIRS // 4:
        function(*arguments, work, PAIRS // 2, EXTRA, PLAN)
    else:
        function(*arguments, work, PAIRS // 4, EXTRA, PLAN)
