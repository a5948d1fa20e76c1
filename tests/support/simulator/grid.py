"""Runs one launch.

All programs run side by side. Within a program, one warp runs as far as it can before the next moves at all, and
it takes over again as soon as it can. A missing barrier then changes the result under one of the two orders.
"""

import enum
import math

import numpy as np

from support.simulator.barriers import Barriers, MBarriers
from support.simulator.errors import KernelFaultError, UnsupportedError
from support.simulator.memory import SharedMemory
from support.simulator.operands import SPECIAL
from support.simulator.warp import LANES, Warp


class WarpOrder(enum.Enum):
    """Which warp of a program runs ahead of the others."""

    FIRST_AHEAD = "first"
    LAST_AHEAD = "last"


class Grid:
    def __init__(self, kernel, shape, shared_size, memory, order):
        """shape: the programs along x, y and z. memory: a `GlobalMemory`, which holds the arguments."""
        self.kernel = kernel
        self.num_programs = math.prod(shape)
        self.order = order
        self.memory = memory
        self.shared = SharedMemory(self.num_programs, shared_size)
        self.barriers = Barriers(self.num_programs)
        self.mbarriers = MBarriers(self.num_programs, shared_size)
        self.tensor_memories = {}  # by program, while it has some allocated
        self._shape = shape

    def space(self, name):
        return {"global": self.memory, "shared": self.shared}[name]

    def run(self):
        warps = [Warp(self, self._first_registers(number)) for number in range(self.kernel.threads // LANES)]
        if self.order is WarpOrder.LAST_AHEAD:
            warps.reverse()
        with np.errstate(all="ignore"):
            while any(warp.advance() for warp in warps):
                warps = [warp for warp in warps if not warp.has_exited()]
        if warps:
            raise KernelFaultError(f"deadlock: {len(warps)} warps wait for something that cannot happen")
        if self.tensor_memories:
            raise KernelFaultError("a program ended without freeing its tensor memory")

    def _first_registers(self, warp_number):
        programs, lanes = np.divmod(np.arange(self.num_programs * LANES), LANES)
        special = {"%tid.x": warp_number * LANES + lanes, "%laneid": lanes}
        indices = np.unravel_index(programs, self._shape, order="F")
        for axis, index, count in zip("xyz", indices, self._shape, strict=True):
            special[f"%ctaid.{axis}"] = index
            special[f"%nctaid.{axis}"] = np.full_like(lanes, count)
        registers = {SPECIAL[name]: values.astype(np.uint32) for name, values in special.items()}
        for parameter, value in zip(self.kernel.parameters, self.memory.values, strict=True):
            if not isinstance(value, int):
                raise UnsupportedError(f"Arguments must be tensors or integers, not {value!r}.")
            registers[parameter] = np.full_like(lanes, value).astype(parameter.storage)
        return registers
