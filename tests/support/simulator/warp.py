"""Registers and control flow.

For speed, a `Warp` is the warp of one number in all of a grid's programs. A register is an array of 32 lanes for
the first program, then 32 for the second, and so on, and an instruction acts on all the threads that stand at it.
"""

import functools
from collections import defaultdict

import numpy as np

from support.simulator import numbers
from support.simulator.barriers import AsyncCopies
from support.simulator.operands import SINK, Immediate

LANES = 32
EXITED = np.iinfo(np.int32).max
_UNWRITTEN = 0x7FF7_7FF7_7FF7_7FF7  # NaN as a float of 16 bits or more, and far out of bounds as an index


@functools.lru_cache(maxsize=4096)
def _constant(value, storage, count):
    array = np.full(count, value % 2**64, np.uint64).astype(storage)
    array.flags.writeable = False
    return array


class Warp:
    """An instruction sees only the active threads: `read` gives one value for each, and `write` takes as many."""

    def __init__(self, grid, registers):
        self.grid = grid
        self._everyone = np.arange(grid.num_programs * LANES)
        self._registers = registers  # their arrays are shared freely, so none is ever changed in place
        self._next = np.zeros(len(self._everyone), np.int32)  # each thread's next instruction
        self._sleepers = []  # (threads, the function that tells which of them may wake)
        self.copies = AsyncCopies(grid.shared, len(self._everyone))
        self.unfinished = defaultdict(list)  # for "ld" and "st": what the next `tcgen05.wait` of that kind completes
        self.threads = self._everyone  # the active ones

    @property
    def programs(self):
        """The program of each active thread."""
        return self.threads // LANES

    @property
    def lanes(self):
        return self.threads % LANES

    def read(self, operand, type):
        """A register that is wider than `type` gives its low bits."""
        storage = numbers.STORAGE[type]
        if isinstance(operand, Immediate):
            bits = _constant(operand.value, storage, len(self.threads))
        else:
            bits = self._contents(operand)
            if self.threads is not self._everyone:
                bits = bits[self.threads]
        return numbers.decode(bits.astype(storage, copy=False), type)

    def write(self, register, values, type):
        """A register that is wider than `type` is filled with the sign, if `type` has one, or with zeros."""
        if register is SINK:
            return
        bits = numbers.encode(values, type)
        if bits.dtype != register.storage:
            bits = (numbers.decode(bits, type) if type[0] == "s" else bits).astype(register.storage)
        if self.threads is self._everyone:
            self._registers[register] = bits
        else:
            merged = self._contents(register).copy()
            merged[self.threads] = bits
            self._registers[register] = merged

    def address(self, operand, space):
        return self.read(operand.base, "u32" if space == "shared" else "u64").astype(np.int64) + operand.offset

    def jump(self, targets):
        self._next[self.threads] = targets

    def sleep_until(self, may_wake):
        """`may_wake()` gives a boolean for each thread that is active now."""
        self._sleepers.append((self.threads, may_wake))

    def has_exited(self):
        return (self._next == EXITED).all()

    def advance(self):
        """Run the threads that are furthest behind, up to a label, branch or barrier. False if none can run."""
        places = self._next.copy()
        self._wake()
        for threads, _ in self._sleepers:
            places[threads] = EXITED
        while (place := int(places.min())) != EXITED:
            here = places == place
            places[here] = EXITED
            if self.grid.kernel.instructions[place].operation.whole_warp:
                here = here.reshape(-1, LANES).all(1).repeat(LANES)
            if here.any():
                self._run(place, self._everyone if here.all() else np.flatnonzero(here))
                return True
        return False

    def _contents(self, register):
        bits = self._registers.get(register)
        return _constant(_UNWRITTEN, register.storage, len(self._everyone)) if bits is None else bits

    def _wake(self):
        sleepers = []
        for threads, may_wake in self._sleepers:
            ready = may_wake()
            if not ready.any():
                sleepers.append((threads, may_wake))
            elif not ready.all():
                sleepers.append((threads[~ready], lambda rest=~ready, may_wake=may_wake: may_wake()[rest]))
        self._sleepers = sleepers

    def _run(self, place, threads):
        instructions = self.grid.kernel.instructions
        diverged = (np.bincount(threads // LANES) % LANES).any()
        while True:
            instruction = instructions[place]
            place += 1
            if instruction.operation.yields:
                self._next[threads] = place
                self._execute(instruction, threads)
                return
            self._execute(instruction, threads)
            following = instructions[place]
            if following.labelled or (diverged and following.operation.whole_warp):
                self._next[threads] = place
                return

    def _execute(self, instruction, threads):
        self.threads = threads
        if instruction.guard is not None:
            enabled = self.read(instruction.guard, "pred") != instruction.negated
            count = np.count_nonzero(enabled)
            if count == 0:
                return
            if count < len(threads):
                self.threads = threads[enabled]
        try:
            instruction.operation.execute(self, *instruction.operands)
        except Exception as error:
            error.add_note(f"at `{instruction.text[:200]}`")
            raise
