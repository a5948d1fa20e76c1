"""sm_100's tensor core, which takes its operands from shared memory, and keeps sums and scales in tensor memory.

One thread of a program gives the orders. As in `tensor_cores.py`, a row of an operand is 32 bytes, and products are
summed in FP64.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from support.simulator.errors import KernelFaultError, UnsupportedError
from support.simulator.instructions.moves import bytes_from, bytes_to
from support.simulator.instructions.table import instruction
from support.simulator.instructions.tensor_cores import matrix_addresses
from support.simulator.numbers import decode_bytes
from support.simulator.operands import SPECIAL, as_vector
from support.simulator.tensor_memory import UNWRITTEN, TensorMemory
from support.simulator.warp import LANES

ONE_PROGRAM = r"cta_group::1"
SHAPE = r"sync\.aligned\.(?P<shape>32x32b|16x32bx2|16x256b)\.x\d+\.b32"
# For each kind of product, what the type fields of its descriptor mean.
_TYPES = {
    "f16": {0: "f16", 1: "bf16"},
    "f8f6f4": {0: "e4m3"},
    "mxf8f6f4": {0: "e4m3", 5: "padded e2m1"},
    "mxf4": {1: "e2m1"},
    "mxf4nvf4": {1: "e2m1"},
}


def _memory_of(warp, program):
    if program not in warp.grid.tensor_memories:
        raise KernelFaultError("tensor memory is used, but none is allocated")
    return warp.grid.tensor_memories[program]


def _orders(warp, *values):
    """For each active thread: its program's tensor memory, and its entry of each of `values`."""
    for program, *entries in zip(warp.programs.tolist(), *(value.tolist() for value in values), strict=True):
        yield _memory_of(warp, program), *entries


def _address(warp, operand):
    return warp.read(operand.base, "u32").astype(np.int64) + operand.offset


@instruction(rf"tcgen05\.alloc\.{ONE_PROGRAM}\.sync\.aligned\.shared\.b32", whole_warp=True)
def allocate(warp, result_place, columns):
    grid = warp.grid
    programs = warp.programs[::LANES]
    for program in programs.tolist():
        if program in grid.tensor_memories:
            raise UnsupportedError("A program may allocate tensor memory only once.")
        grid.tensor_memories[program] = TensorMemory(program, columns.value, grid.shared, grid.mbarriers)
    starts = np.array([[grid.tensor_memories[program].start] for program in programs], np.uint32)
    grid.shared.store(programs, warp.address(result_place, "shared")[::LANES], starts.view(np.uint8))


@instruction(rf"tcgen05\.dealloc\.{ONE_PROGRAM}\.sync\.aligned\.b32", whole_warp=True)
def free(warp, start, columns):
    for program, address in zip(warp.programs[::LANES], warp.read(start, "u32")[::LANES], strict=True):
        _memory_of(warp, program).free(address, columns.value)
        del warp.grid.tensor_memories[program]


@instruction(rf"tcgen05\.relinquish_alloc_permit\.{ONE_PROGRAM}\.sync\.aligned", whole_warp=True)
@instruction(r"tcgen05\.fence::(before|after)_thread_sync")
def no_effect(warp):
    """Programs share no SM here, and each thread's instructions stay in their order."""


def _places(warp, place, count, shape, half_offset):
    """For each program: its tensor memory, and the lanes and columns [32, count] of its threads' registers."""
    thread = np.arange(LANES)[:, None]
    register = np.arange(count)
    if shape == "32x32b":
        lanes = thread
        columns = register
    elif shape == "16x32bx2":
        lanes = thread % 16
        columns = register + thread // 16 * half_offset.value
    else:  # as the sums of `mma.sync`
        lanes = thread // 4 + register // 2 % 2 * 8
        columns = register // 4 * 8 + thread % 4 * 2 + register % 2
    quarter = int(warp.read(SPECIAL["%tid.x"], "u32")[0]) // LANES % 4
    for program, address in zip(warp.programs[::LANES], _address(warp, place)[::LANES], strict=True):
        first_lane, first_column = divmod(address, 1 << 16)
        if ((first_lane + lanes) // LANES != quarter).any():
            raise KernelFaultError("a warp reaches for another's lanes of tensor memory")
        yield _memory_of(warp, program), first_lane + lanes, first_column + columns


@instruction(rf"tcgen05\.ld\.{SHAPE}", whole_warp=True)
def load(warp, result, place, half_offset=None, *, shape):
    """The registers are spoilt at once, and filled by `tcgen05.wait::ld`."""
    registers = as_vector(result)
    places = list(_places(warp, place, len(registers), shape, half_offset))
    bytes_to(warp, registers, np.full((len(warp.threads), len(registers)), UNWRITTEN, np.uint32), "b32")

    def finish():
        bytes_to(warp, registers, np.concatenate([memory.load(*at) for memory, *at in places]), "b32")

    warp.unfinished["ld"].append(finish)


@instruction(rf"tcgen05\.st\.{SHAPE}", whole_warp=True)
def store(warp, place, *operands, shape):
    """The words are spoilt at once, and filled by `tcgen05.wait::st`."""
    registers = as_vector(operands[-1])
    by_program = bytes_from(warp, registers, "b32").view(np.uint32).reshape(-1, LANES, len(registers))
    for (memory, *at), words in zip(_places(warp, place, len(registers), shape, operands[0]), by_program, strict=True):
        memory.store(*at, UNWRITTEN)
        warp.unfinished["st"].append(partial(memory.store, *at, words))


@instruction(r"tcgen05\.wait::(?P<kind>ld|st)\.sync\.aligned", whole_warp=True)
def wait(warp, *, kind):
    for finish in warp.unfinished.pop(kind, []):
        finish()


def _runs(descriptor, rows):
    """The addresses [rows, 2] of the halves of an operand's rows. The descriptor is `wgmma`'s, with a version."""
    if descriptor >> 46 & 7 != 1 or descriptor >> 52 & 0x3FF:
        raise UnsupportedError(f"Unknown fields in the matrix descriptor {descriptor:#x}.")
    return matrix_addresses(np.array([descriptor]), np.arange(rows)[None])[0]


@instruction(rf"tcgen05\.cp\.{ONE_PROGRAM}\.warpx4\.32x128b")
def copy(warp, place, descriptor):
    """32 rows of 16 bytes become four columns, the same in each quarter of the lanes."""
    for memory, address, fields in _orders(warp, _address(warp, place), warp.read(descriptor, "s64")):
        memory.start_work(partial(_finish_copy, memory, address), _runs(fields, 32)[:, 0])


def _finish_copy(memory, address, data):
    memory.store(np.arange(128)[:, None], address + np.arange(4), np.tile(data.view(np.uint32), (4, 1)))


@dataclass(frozen=True)
class _Product:
    """An instruction descriptor. The first scale is a byte of the word that holds a row's scales."""

    rows: int
    columns: int
    left_type: str
    right_type: str
    scale_type: str
    left_first_scale: int
    right_first_scale: int

    @classmethod
    def of(cls, fields, kind):
        left_type = _TYPES[kind].get(fields >> 7 & 7)
        right_type = _TYPES[kind].get(fields >> 10 & 7)
        rows = (fields >> 24 & 31) * 16
        columns = (fields >> 17 & 63) * 8
        is_plain = not fields & 0x8001E04F  # dense, with nothing negated or transposed
        has_fp32_sums = kind.startswith("mx") or fields >> 4 & 3 == 1
        if not (left_type and right_type and is_plain and has_fp32_sums):
            raise UnsupportedError(f"Unknown fields in the instruction descriptor {fields:#x}.")
        if rows not in ((128,) if kind.startswith("mx") else (64, 128)) or not 8 <= columns <= 256:
            raise KernelFaultError(f"there is no {kind} product of {rows} x {columns}")
        scale_type = "ue8m0" if fields >> 23 & 1 else "ue4m3"
        return cls(rows, columns, left_type, right_type, scale_type, fields >> 29 & 3, fields >> 4 & 3)


def _values(halves, type):
    """[rows, K] from bytes [rows, 2, 16]."""
    if type == "padded e2m1":
        return decode_bytes(halves[:, :, :8].reshape(-1, 16), "e2m1")
    return decode_bytes(halves.reshape(-1, 32), type)


def _scaled(values, memory, address, first_scale, type, block):
    """[4, rows, K]: as each quarter of the lanes scales `values`. Row r has lane r % 32 there, in column r // 32."""
    count = values.shape[1] // block
    if first_scale % count:
        raise KernelFaultError(f"{count} scales cannot start at byte {first_scale} of a word")
    column, lane = np.divmod(np.arange(len(values)), 32)
    words = memory.load(np.arange(0, 128, 32)[:, None] + lane, address + column)
    scales = words[:, :, None].view(np.uint8)[:, :, first_scale : first_scale + count]
    return values * decode_bytes(scales, type).repeat(block, axis=2)


def _finish_product(memory, product, address, keep, scaling, left, right):
    a = _values(left, product.left_type)
    b = _values(right, product.right_type)
    if scaling is None:
        sums = a @ b.T
    else:
        left_scales, right_scales, block = scaling
        a = _scaled(a, memory, left_scales, product.left_first_scale, product.scale_type, block)
        b = _scaled(b, memory, right_scales, product.right_first_scale, product.scale_type, block)
        sums = np.concatenate([a[quarter, 32 * quarter : 32 * quarter + 32] @ b[quarter].T for quarter in range(4)])
    first_lane, first_column = divmod(address, 1 << 16)
    quarter, row = np.divmod(np.arange(product.rows), product.rows // 4)  # 64 rows take half of each quarter
    at = (first_lane + 32 * quarter + row)[:, None], first_column + np.arange(product.columns)
    if keep:
        sums += memory.load(*at).view(np.float32)
    memory.store(*at, sums.astype(np.float32).view(np.uint32))


@instruction(rf"tcgen05\.mma\.{ONE_PROGRAM}\.kind::(?P<kind>f16|f8f6f4)")
@instruction(rf"tcgen05\.mma\.{ONE_PROGRAM}\.kind::(?P<kind>mxf8f6f4)\.block_scale\.(block32|scale_vec::1X)")
@instruction(rf"tcgen05\.mma\.{ONE_PROGRAM}\.kind::(?P<kind>mxf4|mxf4nvf4)\.block_scale\.(block32|scale_vec::2X)")
def multiply(warp, sums, left, right, descriptor, *rest, kind, block=32):
    *scale_places, keep_sums = rest
    orders = _orders(
        warp,
        _address(warp, sums),
        warp.read(left, "s64"),
        warp.read(right, "s64"),
        warp.read(descriptor, "u32"),
        warp.read(keep_sums, "pred"),
        *(_address(warp, place) for place in scale_places),
    )
    for memory, address, left_fields, right_fields, fields, keep, *scales in orders:
        product = _Product.of(fields, kind)
        finish = partial(_finish_product, memory, product, address, keep, (*scales, block) if scales else None)
        memory.start_work(finish, _runs(left_fields, product.rows), _runs(right_fields, product.columns))


@instruction(rf"tcgen05\.mma\.{ONE_PROGRAM}\.kind::mxf4nvf4\.block_scale\.(block16|scale_vec::4X)")
def multiply_in_blocks_of_16(warp, *operands):
    multiply(warp, *operands, kind="mxf4nvf4", block=16)


@instruction(rf"tcgen05\.commit\.{ONE_PROGRAM}\.mbarrier::arrive::one(\.shared::cluster)?\.b64", yields=True)
def commit(warp, place):
    for memory, address in _orders(warp, warp.address(place, "shared")):
        memory.commit(address)
