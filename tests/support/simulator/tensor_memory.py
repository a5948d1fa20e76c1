"""The tensor memory of sm_100, and the work that a program has handed to its tensor core.

That work is done in order, and as late as it may be: when a thread waits on the mbarrier of a later `tcgen05.commit`.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from support.simulator.errors import KernelFaultError, UnsupportedError
from support.simulator.memory import SharedMemory

LANES = 128
COLUMNS = 512
UNWRITTEN = 0xFFFFFFFF  # NaN as a sum, and as any scale


@dataclass(frozen=True)
class _Commit:
    barrier: int  # its address


class TensorMemory:
    """That of one program: 128 lanes of 32-bit words. An address is its lane << 16 | its column."""

    def __init__(self, program, columns, shared, mbarriers):
        if columns not in (32, 64, 128, 256, 512):
            raise KernelFaultError(f"{columns} columns of tensor memory cannot be allocated")
        self.start = COLUMNS - columns  # the last columns, so that a kernel cannot take the start for 0
        self._program = program
        self._words = np.full((LANES, columns), UNWRITTEN, np.uint32)
        self._shared = shared
        self._mbarriers = mbarriers
        self._fenced = SharedMemory(1, shared.size)  # what the tensor core is sure to see of shared memory
        self._queue = deque()

    def load(self, lanes, columns):
        return self._words[self._locate(lanes, columns)]

    def store(self, lanes, columns, words):
        self._words[self._locate(lanes, columns)] = words

    def fence(self):
        self._fenced.of_program(0)[:] = self._shared.of_program(self._program)

    def start_work(self, work, *operands):
        """Queue `work(*bytes)`. Each operand is the addresses of 16-byte runs of shared memory.

        The hardware may read them at any time from now until the work is done, so they must hold still.
        """
        early = [self._fenced.load(0, addresses, 16) for addresses in operands]

        def finish():
            for addresses, data in zip(operands, early, strict=True):
                if not np.array_equal(self._shared.load(self._program, addresses, 16), data):
                    raise KernelFaultError(
                        "the tensor core reads shared memory that is not fenced, or is being written"
                    )
            work(*early)

        self._queue.append(finish)

    def commit(self, barrier):
        self._queue.append(_Commit(barrier))

    def work_until(self, barrier):
        """Finish all up to the first commit to this mbarrier, if there is one."""
        if _Commit(barrier) not in self._queue:
            return
        while True:
            entry = self._queue.popleft()
            if not isinstance(entry, _Commit):
                entry()
                continue
            self._mbarriers.arrive(np.array([self._program]), np.array([entry.barrier]), 1)
            if entry.barrier == barrier:
                return

    def free(self, start, columns):
        if (start, columns) != (self.start, COLUMNS - self.start):
            raise UnsupportedError("A program must free all its tensor memory at once.")
        if self._queue:
            raise KernelFaultError("tensor memory is freed while the tensor core still works")

    def _locate(self, lanes, columns):
        if np.min(columns) < self.start or np.max(columns) >= COLUMNS or np.max(lanes) >= LANES:
            raise KernelFaultError(f"out of bounds: columns {np.min(columns)} to {np.max(columns)} of tensor memory")
        return lanes, columns - self.start
