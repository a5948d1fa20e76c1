"""What threads wait for: barriers, mbarriers and asynchronous copies.

Each method takes one entry for each thread that executes the instruction.
"""

from dataclasses import dataclass

import numpy as np

from support.simulator.errors import KernelFaultError
from support.simulator.memory import POISON, SHARED_START


class Barriers:
    """The 16 numbered barriers of each program."""

    def __init__(self, programs):
        self._arrived = np.zeros((programs, 16), int)
        self._rounds = np.zeros((programs, 16), int)

    def arrive(self, programs, numbers, expected):
        """Returns a function that tells which of these threads may go on."""
        at = programs, numbers
        round = self._rounds[at]
        np.add.at(self._arrived, at, 1)
        complete = self._arrived[at] >= expected
        self._rounds[at] = round + complete
        self._arrived[at] *= ~complete
        return lambda: self._rounds[at] > round


class MBarriers:
    """Barriers in shared memory. A phase ends when as many threads have arrived as `init` said."""

    def __init__(self, programs, shared_size):
        shape = programs, shared_size // 8
        self._expected = np.zeros(shape, np.int32)  # 0 where there is no barrier
        self._arrived = np.zeros(shape, np.int32)

    def init(self, programs, addresses, counts):
        at = self._locate(programs, addresses)
        self._expected[at] = counts
        self._arrived[at] = 0

    def invalidate(self, programs, addresses):
        self._expected[self._locate_valid(programs, addresses)] = 0

    def arrive(self, programs, addresses, counts):
        np.add.at(self._arrived, self._locate_valid(programs, addresses), counts)

    def watch(self, programs, addresses, parities):
        """Returns a function that tells for which of these threads the phase of that parity is over."""
        at = self._locate_valid(programs, addresses)
        expected = self._expected[at]
        return lambda: self._arrived[at] // expected % 2 != parities

    def _locate(self, programs, addresses):
        slots, misalignment = np.divmod(addresses - SHARED_START, 8)
        if misalignment.any() or slots.min() < 0 or slots.max() >= self._expected.shape[1]:
            raise KernelFaultError("an mbarrier is misaligned or out of bounds")
        return programs, slots

    def _locate_valid(self, programs, addresses):
        at = self._locate(programs, addresses)
        if not self._expected[at].all():
            raise KernelFaultError("an mbarrier is used before its init")
        return at


@dataclass
class _Copy:
    threads: np.ndarray
    programs: np.ndarray
    addresses: np.ndarray
    data: np.ndarray
    groups: np.ndarray  # how many groups each thread had committed before it

    def only(self, mask):
        return _Copy(**{name: value[mask] for name, value in vars(self).items()})


class AsyncCopies:
    """A warp's copies to shared memory. Each spoils its destination at once, and lands as late as it may."""

    def __init__(self, shared, num_threads):
        self._shared = shared
        self._committed = np.zeros(num_threads, int)
        self._in_flight = []

    def start(self, threads, programs, addresses, data):
        self._shared.store(programs, addresses, np.full_like(data, POISON))
        self._in_flight.append(_Copy(threads, programs, addresses, data, self._committed[threads]))

    def commit(self, threads):
        self._committed[threads] += 1

    def land(self, threads, groups_left=None):
        """Complete these threads' copies: all of them, or the committed groups but for the last few."""
        first_left = np.zeros_like(self._committed)
        first_left[threads] = np.iinfo(int).max if groups_left is None else self._committed[threads] - groups_left
        in_flight = []
        for copy in self._in_flight:
            due = copy.groups < first_left[copy.threads]
            if due.any():
                self._shared.store(copy.programs[due], copy.addresses[due], copy.data[due])
            if not due.all():
                in_flight.append(copy.only(~due))
        self._in_flight = in_flight
