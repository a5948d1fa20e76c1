"""The rules of programmatic dependent launch.

A kernel launched that way may start while the one before it still runs, until it executes `griddepcontrol.wait`.
The simulator runs kernels one after another, so it checks that overlapping them would have changed nothing:

1. Before a program waits, it stores nothing, and loads nothing that the previous kernel wrote.
2. It lets the next kernel start only after it has waited, and some program does wait. So no kernel overlaps
   with any but the one just before it.

If a launch shares no tensor with the previous one, then other work is taken to lie between them, which may
have written anything.
"""

import numpy as np
import torch

from support.simulator.errors import KernelFaultError


def _allocation(tensor):
    return tensor.untyped_storage().data_ptr()


class Overlap:
    """What one launch may not do yet. Tensors are named by their index among its arguments."""

    def __init__(self, arguments, programs, is_dependent, previous):
        self.arguments = arguments  # kept, so that no new tensor takes the address of one of these
        self.allocations = {
            index: _allocation(value) for index, value in enumerate(arguments) if torch.is_tensor(value)
        }
        self.written = set()
        self._early = np.full(programs, is_dependent)  # the programs that have yet to wait
        self._unready = set(self.allocations.values())
        if previous is not None and self._unready & set(previous.allocations.values()):
            self._unready = previous.written

    def check_load(self, programs, index):
        if self.allocations[index] in self._unready and self._early[programs].any():
            raise KernelFaultError(f"argument {index} is read before griddepcontrol.wait, and may not be written yet")

    def check_store(self, programs, index):
        if self._early[programs].any():
            raise KernelFaultError(f"argument {index} is written before griddepcontrol.wait, and may still be in use")
        self.written.add(self.allocations[index])

    def wait(self, programs):
        self._early[programs] = False

    def launch_dependents(self, programs):
        if self._early[programs].any():
            raise KernelFaultError("the next kernel is let in before griddepcontrol.wait")

    def finish(self):
        if self._early.all():
            raise KernelFaultError("a dependent launch ended, and no program had executed griddepcontrol.wait")
