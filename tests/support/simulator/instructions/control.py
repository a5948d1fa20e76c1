"""Branches, barriers and dependent launch."""

import numpy as np

from support.simulator.instructions.table import instruction
from support.simulator.operands import SINK, Immediate
from support.simulator.warp import EXITED


@instruction(r"bra(\.uni)?", yields=True)
def branch(warp, label):
    warp.jump(label.value)


@instruction(r"brx\.idx(\.uni)?", yields=True)
def branch_by_index(warp, index, labels):
    warp.jump(np.array([label.value for label in labels])[warp.read(index, "u32")])


@instruction(r"ret|exit", yields=True)
def leave(warp):
    warp.jump(EXITED)


@instruction(r"bar\.sync", whole_warp=True, yields=True)
@instruction(r"barrier\.sync", yields=True)
def barrier(warp, number, threads=None):
    expected = warp.grid.kernel.threads if threads is None else warp.read(threads, "u32")
    warp.sleep_until(warp.grid.barriers.arrive(warp.programs, warp.read(number, "u32"), expected))


@instruction(r"bar\.warp\.sync", whole_warp=True)
@instruction(r"setmaxnreg\.(inc|dec)\.sync\.aligned\.u32", whole_warp=True)
def no_effect(warp, *operands):
    """Registers are unlimited here."""


@instruction(r"fence\.proxy\.async(\.shared)?")
def fence_for_tensor_core(warp):
    """Only `tcgen05` depends on it here: `wgmma` sees shared memory as it is."""
    for program in warp.grid.tensor_memories.keys() & set(warp.programs.tolist()):
        warp.grid.tensor_memories[program].fence()


@instruction(r"mbarrier\.init\.shared\.b64")
def init_mbarrier(warp, place, count):
    warp.grid.mbarriers.init(warp.programs, warp.address(place, "shared"), warp.read(count, "u32"))


@instruction(r"mbarrier\.inval\.shared\.b64")
def invalidate_mbarrier(warp, place):
    warp.grid.mbarriers.invalidate(warp.programs, warp.address(place, "shared"))


@instruction(r"mbarrier\.arrive\.shared\.b64", yields=True)
def arrive(warp, state, place, count=None):
    assert state is SINK
    warp.grid.mbarriers.arrive(warp.programs, warp.address(place, "shared"), warp.read(count or Immediate(1), "s32"))


@instruction(r"cp\.async\.mbarrier\.arrive\.noinc\.shared\.b64", yields=True)
def arrive_after_copies(warp, place):
    warp.copies.land(warp.threads)
    arrive(warp, SINK, place)


@instruction(r"mbarrier\.try_wait\.parity\.shared\.b64", yields=True)
def wait_for_phase(warp, result, place, parity):
    """It never gives up, so the loop around it runs once. Only now does a tensor core do the work that it waits for."""
    memories = warp.grid.tensor_memories
    programs = warp.programs
    addresses = warp.address(place, "shared")
    is_over = warp.grid.mbarriers.watch(programs, addresses, warp.read(parity, "u32") & 1)
    asleep = np.ones(len(programs), bool)

    def is_over_after_work():
        asleep[is_over()] = False
        for program, address in set(zip(programs[asleep].tolist(), addresses[asleep].tolist(), strict=True)):
            memories[program].work_until(address)
        asleep[is_over()] = False
        return ~asleep

    warp.sleep_until(is_over_after_work if memories else is_over)
    warp.write(result, np.ones(len(warp.threads), bool), "pred")


@instruction(r"griddepcontrol\.wait")
def wait_for_previous_kernel(warp):
    warp.grid.memory.overlap.wait(warp.programs)


@instruction(r"griddepcontrol\.launch_dependents")
def let_next_kernel_start(warp):
    warp.grid.memory.overlap.launch_dependents(warp.programs)
