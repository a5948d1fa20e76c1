"""A Triton driver whose launches run in the simulator. It needs a process in which Triton compiles."""

import functools
import math
from pathlib import Path

import triton
from triton.backends.nvidia.compiler import CUDABackend

from support import offline
from support.simulator import ptx
from support.simulator.grid import Grid, WarpOrder
from support.simulator.memory import GlobalMemory
from support.simulator.stream import Overlap

_SCRATCH_POINTERS = [0, 0]  # Triton appends two parameters, which these kernels leave unused
_parse = functools.lru_cache(maxsize=32)(ptx.parse)


class Driver(offline.Driver):
    """Set `order` and `edit` at any time. `edit(kernel name, PTX)` gives the PTX to run, so a test can break it."""

    def __init__(self, gpu, processors):
        super().__init__(gpu, processors)
        self.order = WarpOrder.FIRST_AHEAD
        self.edit = lambda name, text: text
        self._previous = None

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, binary, packed_metadata, launch_metadata, enter_hook, exit_hook, *arguments):
            passed = _passed(arguments, source.signature.values())
            # Triton keeps this function for longer than a test keeps its driver.
            triton.runtime.driver.active.launch(binary.decode(), metadata, (x, y, z), passed)

        return launch

    def launch(self, text, metadata, shape, arguments):
        if math.prod(shape) == 0:
            return
        kernel = _parse(self.edit(metadata.name, text))
        overlap = Overlap(arguments, math.prod(shape), metadata.launch_pdl, self._previous)
        self._previous = overlap
        memory = GlobalMemory(arguments + _SCRATCH_POINTERS, overlap)
        try:
            Grid(kernel, shape, metadata.shared, memory, self.order).run()
            overlap.finish()
        except Exception as error:
            error.add_note(f"in {kernel.name} for {self.gpu}, {self.order}")
            raise


def _passed(arguments, types):
    """The kernel's parameters: tuples are laid flat, and constants are left out."""
    passed = []
    for value, type in zip(arguments, types, strict=True):
        if isinstance(type, tuple):
            passed += _passed(value, type)
        elif type != "constexpr":
            passed.append(value)
    return passed


@functools.cache
def _stop_compiling_at_ptx():
    """The assembler would double the time to compile. Such "binaries" must never reach a GPU's cache."""
    CUDABackend.make_cubin = lambda backend, text, *settings: text.encode()
    triton.knobs.cache.dir = str(Path(triton.knobs.cache.dir) / "simulator")
    triton.knobs.compilation.disable_line_info = True


def install(gpu, processors=2):
    """From now on, Triton compiles for `gpu` and launches in the simulator.

    With few processors, each program of a persistent kernel takes several tiles even of a small layer.
    """
    assert not triton.knobs.runtime.interpret, "Triton interprets in this process. Mark the test as `simulated`."
    _stop_compiling_at_ptx()
    driver = Driver(gpu, processors)
    offline.activate(driver)
    return driver
