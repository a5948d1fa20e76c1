"""Instructions that pass values between the lanes of a warp."""

import numpy as np

from support.simulator.errors import UnsupportedError
from support.simulator.instructions.integers import ELEMENTWISE
from support.simulator.instructions.moves import bytes_from, bytes_to
from support.simulator.instructions.table import instruction
from support.simulator.operands import as_vector
from support.simulator.warp import LANES

MATRICES = r"sync\.aligned\.m8n8\.x[124](?P<transposed>\.trans)?\.shared\.b16"


def _require_all_lanes(warp, members):
    if (warp.read(members, "s32") != -1).any() or len(warp.threads) % LANES:
        raise UnsupportedError("Only whole warps may take part.")


@instruction(r"shfl\.sync\.(?P<mode>bfly|idx|up|down)\.b32", whole_warp=True)
def shuffle(warp, result, source, lane_operand, limits, members, *, mode):
    """A lane whose source is outside its segment of the warp keeps its own value."""
    _require_all_lanes(warp, members)
    lane = warp.lanes
    given = warp.read(lane_operand, "s32") & 31
    segment_mask = warp.read(limits, "s32") >> 8 & 31
    bound = lane & segment_mask | warp.read(limits, "s32") & 31 & ~segment_mask
    if mode == "bfly":
        wanted = lane ^ given
    elif mode == "idx":
        wanted = lane & segment_mask | given & ~segment_mask
    else:
        wanted = lane - given if mode == "up" else lane + given
    inside = wanted >= bound if mode == "up" else wanted <= bound
    first_of_warp = np.arange(len(lane)) - lane
    warp.write(result, warp.read(source, "b32")[first_of_warp + np.where(inside, wanted, lane)], "b32")


@instruction(r"redux\.sync\.(?P<name>add|min|max|and|or|xor)\.(?P<type>[bsu]32)", whole_warp=True)
def reduce(warp, result, source, members, *, name, type):
    _require_all_lanes(warp, members)
    totals = ELEMENTWISE[name].reduce(warp.read(source, type).reshape(-1, LANES), axis=1)
    warp.write(result, totals.repeat(LANES), type)


@instruction(r"vote\.sync\.ballot\.b32", whole_warp=True)
def ballot(warp, result, predicate, members):
    _require_all_lanes(warp, members)
    votes = np.packbits(warp.read(predicate, "pred"), bitorder="little").view(np.uint32)
    warp.write(result, votes.repeat(LANES), "b32")


@instruction(r"elect\.sync", whole_warp=True)
def elect(warp, results, members):
    _require_all_lanes(warp, members)
    leader, is_leader = results
    warp.write(leader, np.zeros_like(warp.lanes), "u32")
    warp.write(is_leader, warp.lanes == 0, "pred")


def _matrix_rows(warp, place, count):
    """The programs and addresses of the rows of `count` 8 x 8 matrices. Lane 8i + r points at row r of matrix i."""
    pointing = warp.lanes < 8 * count
    return warp.programs[pointing], warp.address(place, "shared")[pointing]


@instruction(rf"ldmatrix\.{MATRICES}", whole_warp=True)
def load_matrices(warp, result, source, *, transposed):
    """Register i of lane l gets elements 2l and 2l + 1 of matrix i."""
    registers = as_vector(result)
    rows = warp.grid.shared.load(*_matrix_rows(warp, source, len(registers)), 16)
    matrices = rows.view(np.uint16).reshape(-1, len(registers), 8, 8)
    if transposed:
        matrices = matrices.swapaxes(2, 3)
    by_lane = matrices.reshape(-1, len(registers), LANES, 2).swapaxes(1, 2)
    bytes_to(warp, registers, by_lane.reshape(len(warp.threads), -1), "b32")


@instruction(rf"stmatrix\.{MATRICES}", whole_warp=True)
def store_matrices(warp, destination, source, *, transposed):
    registers = as_vector(source)
    by_lane = bytes_from(warp, registers, "b32").view(np.uint16).reshape(-1, LANES, len(registers), 2)
    matrices = by_lane.swapaxes(1, 2).reshape(-1, len(registers), 8, 8)
    if transposed:
        matrices = matrices.swapaxes(2, 3)
    rows = np.ascontiguousarray(matrices).reshape(-1, 8).view(np.uint8)
    warp.grid.shared.store(*_matrix_rows(warp, destination, len(registers)), rows)
