"""Where a block scale lies in each tiled layout.

These use nothing but integer operators, so that one definition serves Python ints, PyTorch tensors and,
through `triton.jit`, kernels. Triton needs its language imported here, and the annotations quoted.
"""

from typing import Any

import triton.language as tl  # noqa: F401

Index = Any


def interleaved_offset(row: "Index", block: "Index", tiles_across: "Index") -> "Index":
    """Tiles of 128 rows by 4 blocks, each stored as [32, 4, 4], a row of tiles after the other."""
    tile = row // 128 * tiles_across + block // 4
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4


def cdna4_offset(row: "Index", block: "Index", blocks_across: "Index") -> "Index":
    """AMD's preshuffle: bands of 32 rows, in tiles of 8 blocks. `blocks_across` is a multiple of 8."""
    tile = row // 32 * 32 * blocks_across + block // 8 * 256
    return tile + block % 4 * 64 + row % 16 * 4 + block // 4 % 2 * 2 + row // 16 % 2
