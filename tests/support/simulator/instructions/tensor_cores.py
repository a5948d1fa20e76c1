"""`mma.sync` and `wgmma`. For each warp, both compute D [16, N] = A [16, K] @ B [N, K]ᵀ + C.

A row of A or B is always 32 bytes. The lanes of a warp form 8 groups of 4, and a group holds a row of each 8-row
block. Products are summed in FP64 and rounded once, which is more exact than the hardware.
"""

import numpy as np

from support.simulator.errors import UnsupportedError
from support.simulator.instructions.moves import bytes_from, bytes_to
from support.simulator.instructions.table import instruction
from support.simulator.numbers import decode_bytes
from support.simulator.operands import SPECIAL, as_vector
from support.simulator.warp import LANES

MMA = r"mma\.sync\.aligned\.m16n8"
WGMMA = r"wgmma\.mma_async\.sync\.aligned\.m64n\d+"
_SWIZZLE_BYTES = np.array([0, 128, 64, 32])


def _operand_from_registers(warp, registers):
    """Bytes [warps, rows, 32]. A register holds 4 bytes of a row; they go down the 8-row blocks, then across."""
    blocks = len(registers) // 2
    data = bytes_from(warp, registers, "b32").reshape(-1, 8, 4, 2, blocks, 4)  # warp, group, lane, half, block, byte
    return data.transpose(0, 4, 1, 3, 2, 5).reshape(-1, 8 * blocks, 32)


def matrix_addresses(descriptors, rows):
    """[descriptors, rows, 2]: where the halves of a K-major matrix's rows lie. rows: [descriptors or 1, rows]."""
    fields = descriptors[:, None, None]
    start = (fields & 0x3FFF) << 4
    half_stride = (fields >> 16 & 0x3FFF) << 4
    block_stride = (fields >> 32 & 0x3FFF) << 4
    swizzle = _SWIZZLE_BYTES[fields >> 62 & 3]
    if (fields >> 49 & 7)[swizzle > 0].any():  # it shifts the swizzle, and Triton sets it even where there is none
        raise UnsupportedError("A descriptor has a base offset.")
    block, row = np.divmod(rows[:, :, None], 8)
    half = np.arange(2)  # 16 bytes of a row stay together
    plain = start + block * block_stride + row * 16 + half * half_stride
    linear = start + block * block_stride + row * swizzle + half * 16
    swizzled = linear ^ (linear >> 7 & (swizzle // 16 - 1)) << 4
    return np.where(swizzle == 0, plain, swizzled)


def _operand_from_shared(warp, descriptor, rows):
    """Bytes [warps, rows, 32] of the matrix that a descriptor names."""
    addresses = matrix_addresses(warp.read(descriptor, "s64")[::LANES], rows)
    data = warp.grid.shared.load(warp.programs[::LANES, None, None], addresses, 16)
    return data.reshape(len(addresses), -1, 32)


def _accumulate(warp, results, addends, a, b, keep=True):
    """A register pair holds two neighbouring columns; pairs go down the two 8-row blocks, then across."""
    product = a @ b.swapaxes(1, 2)
    product = product.reshape(len(product), 2, 8, -1, 4, 2)  # warp, block, group, eight columns, lane, column
    by_thread = product.transpose(0, 2, 4, 3, 1, 5).reshape(len(warp.threads), -1)
    before = bytes_from(warp, addends, "f32").view(np.float32)
    bytes_to(warp, results, (np.where(keep, before, 0) + by_thread).astype(np.float32), "f32")


@instruction(rf"{MMA}k16\.row\.col\.f32\.(?P<type>bf16|f16)\.(?P=type)\.f32", whole_warp=True)
@instruction(rf"{MMA}k32\.row\.col\.f32\.(?P<type>e4m3)\.e4m3\.f32", whole_warp=True)
def multiply(warp, results, left, right, addends, *, type):
    a = decode_bytes(_operand_from_registers(warp, left), type)
    b = decode_bytes(_operand_from_registers(warp, right), type)
    _accumulate(warp, results, addends, a, b)


@instruction(
    rf"{MMA}k(32|64)\.row\.col\.kind::(mxf4|mxf4nvf4|mxf8f6f4(?!.*e2m1))\.block_scale\.scale_vec::(?P<count>[124])X"
    r"\.f32\.(?P<type>e2m1|e4m3)\.(?P=type)\.f32\.(?P<scale_type>ue4m3|ue8m0)",
    whole_warp=True,
)
def multiply_scaled(
    warp,
    results,
    left,
    right,
    addends,
    left_scales,
    left_choice,
    right_scales,
    right_choice,
    *,
    count,
    type,
    scale_type,
):
    """Each row has `count` scales. A choice is (their first byte, which lanes of a group hold them)."""

    def scaled(registers, scale_register, choice):
        values = decode_bytes(_operand_from_registers(warp, registers), type)
        first_byte, lane_choice = (part.value for part in choice)
        blocks = len(registers) // 2
        block, group = np.divmod(np.arange(8 * blocks), 8)
        holders = 4 * group + blocks * lane_choice + block
        held = bytes_from(warp, as_vector(scale_register), "b32").reshape(-1, LANES, 4)
        scales = decode_bytes(held[:, holders, first_byte : first_byte + int(count)], scale_type)
        return values * scales.repeat(values.shape[2] // int(count), axis=2)

    a = scaled(left, left_scales, left_choice)
    b = scaled(right, right_scales, right_choice)
    _accumulate(warp, results, addends, a, b)


@instruction(rf"{WGMMA}k16\.f32\.(?P<type>bf16|f16)\.(?P=type)", whole_warp=True)
@instruction(rf"{WGMMA}k32\.f32\.(?P<type>e4m3)\.e4m3", whole_warp=True)
def multiply_in_warpgroup(warp, sums, left, right, keep_sums, left_sign, right_sign, *transposes, type):
    """Each of the four warps does its own 16 rows, at once."""
    if left_sign.value != 1 or right_sign.value != 1 or any(flag.value for flag in transposes):
        raise UnsupportedError("An operand is negated or transposed.")
    if isinstance(left, tuple):
        a = _operand_from_registers(warp, left)
    else:
        number = warp.read(SPECIAL["%tid.x"], "s32")[::LANES] // LANES % 4
        a = _operand_from_shared(warp, left, 16 * number[:, None] + np.arange(16))
    b = _operand_from_shared(warp, right, np.arange(2 * len(sums))[None])
    keep = warp.read(keep_sums, "pred")[:, None]
    _accumulate(warp, sums, sums, decode_bytes(a, type), decode_bytes(b, type), keep)


@instruction(r"wgmma\.(fence|commit_group|wait_group)\.sync\.aligned", whole_warp=True)
def order_products(warp, *operands):
    """Products are complete at once. `support.sass.hazards` checks these waits, in the machine code."""
