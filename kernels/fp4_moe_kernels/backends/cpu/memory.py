"""The memory that the kernels work in."""

import functools
import math

import numpy as np
from numpy.typing import DTypeLike

from fp4_moe_kernels.backends.cpu.kernel import NUM_PHASES, TILE_COLUMNS, Scratch
from fp4_moe_kernels.backends.cpu.product import CACHE_LINE, TILE_ROWS, GemmRows, row_bytes
from fp4_moe_kernels.backends.cpu.team import PROGRESS_SIZE
from fp4_moe_kernels.backends.cpu.vectors import LANES

_MOST_SUMS = 2**26  # FP32 values. A larger batch goes in parts
_ROWS_PER_EXPERT = 256  # in one part of a batch: four full tiles


def allocate(dtype: DTypeLike, *shape: int) -> np.ndarray:
    """Uninitialized, from the start of a cache line. Unlike PyTorch, NumPy asks Linux for huge pages."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + CACHE_LINE, dtype=np.uint8)
    skip = -raw.ctypes.data % CACHE_LINE
    return raw[skip : skip + size].view(dtype).reshape(shape)


@functools.lru_cache(maxsize=8)
def scratch_for(
    python_thread: int, threads: int, num_experts: int, hidden: int, intermediate: int, is_wide: bool
) -> Scratch:
    """All layers of one shape share this, when the same Python thread calls them. Only pages in use take memory."""
    widest = max(hidden, 2 * intermediate)
    pairs = min(_MOST_SUMS // widest, _ROWS_PER_EXPERT * num_experts)

    def rows(width: int) -> GemmRows:
        return GemmRows(blocks=allocate(np.uint8, pairs, row_bytes(width, is_wide)), scales=allocate(np.float32, pairs))

    return Scratch(
        tokens=rows(hidden),  # the first GEMM's input
        activated=rows(intermediate),  # the second's
        sums=allocate(np.float32, pairs, widest + LANES),  # each GEMM's result in turn, padded against cache conflicts
        row_of_pair=allocate(np.int64, pairs),  # -1 for a pair with no expert here
        tiles=allocate(np.int64, num_experts + pairs // TILE_ROWS, TILE_COLUMNS),
        next_row=allocate(np.int64, num_experts),  # each expert's next free row, while pairs are sorted
        progress=allocate(np.int64, NUM_PHASES, PROGRESS_SIZE),
        values=allocate(np.float32, threads, widest),  # this and the next two: each thread's own
        block_scales=allocate(np.float32, threads, widest),
        totals=allocate(np.float32, threads, TILE_ROWS * LANES),
    )
