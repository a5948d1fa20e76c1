"""Global and shared memory. An access is one address for each thread, and moves bytes [threads, size]."""

import numpy as np
import torch

from support.simulator.errors import KernelFaultError

POISON = 0xFF  # NaN in every float type
SHARED_START = 1024  # the hardware keeps the first KiB
_TENSOR_SPACING = 1 << 40  # so far apart that no wrong index reaches the next tensor


def _runs_of(data, size):
    """A view of the bytes `data` whose row i is data[i : i + size]."""
    return np.ndarray((len(data) - size + 1, size), np.uint8, data, strides=(1, 1))


def _check(space, addresses, start, length, size):
    if (addresses % size).any():
        raise KernelFaultError(f"misaligned access to {size} bytes of {space}")
    least = int(addresses.min()) - start
    most = int(addresses.max()) - start + size
    if least < 0 or most > length:
        raise KernelFaultError(f"out of bounds: bytes {least} to {most} of {space}, which has {length}")


def bytes_of(tensor):
    """The memory from a CPU tensor's first element to its last, not copied."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided([span if tensor.numel() else 0], [1]).view(torch.uint8).numpy()


class GlobalMemory:
    """The tensors among a launch's arguments, and nothing else."""

    def __init__(self, arguments, overlap):
        self.overlap = overlap
        self.values = []  # each argument as the kernel gets it
        self._data = {}
        for index, argument in enumerate(arguments):
            if torch.is_tensor(argument):
                self._data[index] = bytes_of(argument)
                self.values.append((index + 1) * _TENSOR_SPACING + argument.data_ptr() % 256)
            else:
                self.values.append(argument)

    def load(self, programs, addresses, size):
        index, offsets = self._locate(addresses, size)
        self.overlap.check_load(programs, index)
        return _runs_of(self._data[index], size)[offsets]

    def store(self, programs, addresses, data):
        index, offsets = self._locate(addresses, data.shape[1])
        self.overlap.check_store(programs, index)
        _runs_of(self._data[index], data.shape[1])[offsets] = data

    def _locate(self, addresses, size):
        """Which argument the addresses lie in, and where."""
        index = round(int(addresses[0]) / _TENSOR_SPACING) - 1
        if index not in self._data:
            raise KernelFaultError(f"out of bounds: address {addresses[0]:#x} is in none of the kernel's arguments")
        _check(f"argument {index}", addresses, self.values[index], len(self._data[index]), size)
        return index, addresses - self.values[index]


class SharedMemory:
    """That of each program. It starts out poisoned, so that a read which comes too early shows."""

    def __init__(self, programs, size):
        self.size = size
        self._data = np.full(programs * size, POISON, np.uint8)

    def load(self, programs, addresses, size):
        offsets = self._locate(programs, addresses, size)
        return _runs_of(self._data, size)[offsets]

    def store(self, programs, addresses, data):
        offsets = self._locate(programs, addresses, data.shape[1])
        _runs_of(self._data, data.shape[1])[offsets] = data

    def of_program(self, program):
        return self._data[program * self.size : (program + 1) * self.size]

    def _locate(self, programs, addresses, size):
        _check("shared memory", addresses, SHARED_START, self.size, size)
        return programs * self.size + (addresses - SHARED_START)
