"""Moving bits between registers and memory."""

import numpy as np

from support.simulator.grid import WarpOrder
from support.simulator.instructions.table import instruction
from support.simulator.numbers import STORAGE, decode
from support.simulator.operands import as_vector

SPACE = r"(?P<space>global|shared)"
HINTS = r"(\.(nc|ca|cg|cs|wb|wt|L1::\w+|L2::\d+B))*"  # about caching, which changes no value
ELEMENTS = r"(\.v[248])?\.(?P<type>[bsu](8|16|32|64)|f32)"
ORDERING = r"(\.(relaxed|acquire|release|acq_rel|cta|gpu|sys))*"  # memory here is always coherent


def bytes_from(warp, registers, type):
    """[threads, bytes] of these registers, side by side."""
    bit_type = f"b{8 * STORAGE[type].itemsize}"
    return np.stack([warp.read(register, bit_type) for register in registers], axis=1).view(np.uint8)


def bytes_to(warp, registers, data, type):
    values = decode(np.ascontiguousarray(data).view(STORAGE[type]), type)
    for register, column in zip(registers, values.T, strict=True):
        warp.write(register, column, type)


@instruction(r"mov\.(?P<type>[bsu](16|32|64)|f32|pred)")
def move(warp, result, source, *, type):
    """A vector on either side packs or unpacks, the low part first."""
    if isinstance(source, tuple):
        bytes_to(warp, [result], bytes_from(warp, source, f"b{int(type[1:]) // len(source)}"), type)
    elif isinstance(result, tuple):
        bytes_to(warp, result, bytes_from(warp, [source], type), f"b{int(type[1:]) // len(result)}")
    else:
        warp.write(result, warp.read(source, type), type)


@instruction(r"selp\.(?P<type>[bsu](16|32|64)|f32)")
def select(warp, result, if_true, if_false, condition, *, type):
    warp.write(
        result, np.where(warp.read(condition, "pred"), warp.read(if_true, type), warp.read(if_false, type)), type
    )


@instruction(r"ld\.param\.(?P<type>[bsu](8|16|32|64))")
def load_parameter(warp, result, parameter, *, type):
    assert parameter.offset == 0
    warp.write(result, warp.read(parameter.base, type), type)


@instruction(rf"ld\.{SPACE}{HINTS}{ELEMENTS}")
def load(warp, result, source, *, space, type):
    registers = as_vector(result)
    size = len(registers) * STORAGE[type].itemsize
    bytes_to(warp, registers, warp.grid.space(space).load(warp.programs, warp.address(source, space), size), type)


@instruction(rf"st\.{SPACE}{HINTS}{ELEMENTS}")
def store(warp, destination, source, *, space, type):
    data = bytes_from(warp, as_vector(source), type)
    warp.grid.space(space).store(warp.programs, warp.address(destination, space), data)


@instruction(rf"atom{ORDERING}\.{SPACE}{ORDERING}\.add\.[su]32")
def atomic_add(warp, result, place, addend, *, space):
    """Threads take their turns in the direction of the warp order."""
    memory = warp.grid.space(space)
    programs = warp.programs
    addresses = warp.address(place, space)
    addends = warp.read(addend, "u32")
    before = np.empty_like(addends)
    waiting = np.arange(len(addends))
    if warp.grid.order is WarpOrder.LAST_AHEAD:
        waiting = waiting[::-1]
    words = addresses + (programs << 32 if space == "shared" else 0)
    while len(waiting):
        _, firsts = np.unique(words[waiting], return_index=True)
        turn = waiting[firsts]  # one thread for each word
        before[turn] = memory.load(programs[turn], addresses[turn], 4).view(np.uint32)[:, 0]
        memory.store(programs[turn], addresses[turn], (before[turn] + addends[turn])[:, None].view(np.uint8))
        waiting = np.delete(waiting, firsts)
    warp.write(result, before, "u32")


@instruction(r"cp\.async\.c[ag]\.shared\.global")
def start_copy(warp, destination, source, size, source_size):
    """Bytes past `source_size` are zeros. With none to read, the source's address may be anything."""
    wanted = warp.read(source_size, "u32")
    reads = wanted > 0
    data = np.zeros((len(wanted), size.value), np.uint8)
    if reads.any():
        data[reads] = warp.grid.memory.load(warp.programs[reads], warp.address(source, "global")[reads], size.value)
    data[np.arange(size.value) >= wanted[:, None]] = 0
    warp.copies.start(warp.threads, warp.programs, warp.address(destination, "shared"), data)


@instruction(r"cp\.async\.commit_group")
def commit_copies(warp):
    warp.copies.commit(warp.threads)


@instruction(r"cp\.async\.wait_group")
def wait_for_copies(warp, groups_left):
    warp.copies.land(warp.threads, groups_left.value)
