"""How a GEMM's work is cut up. Each GEMM has a default for every shape, which a caller may override."""

import math
from dataclasses import dataclass

STEP = 128  # of K: the width of a panel of weights. N and K are padded to it


@dataclass(frozen=True)
class Tile:
    """What one program multiplies at a time, and with what means.

    pairs: sorted rows of one expert. weight_rows: rows of that expert's matrix.
    warps: those that multiply. stages: steps that are being loaded at once. step: columns of K in each.
    split: parts of K, which go to different programs. The next kernel adds their FP32 sums.
    group: tiles of pairs that cross the matrix together, to share its weights in L2.
    programs_per_sm: of a persistent kernel, whose programs each take many tiles; otherwise 0.
    """

    pairs: int
    weight_rows: int
    warps: int
    stages: int
    step: int = STEP
    split: int = 1
    group: int = 1
    programs_per_sm: int = 0


@dataclass(frozen=True)
class Tiles:
    """The tiles of a layer's two GEMMs. The pairs are sorted once, so both take as many to a tile."""

    first: Tile
    second: Tile

    def __post_init__(self) -> None:
        if self.first.pairs != self.second.pairs:
            raise ValueError(
                f"Both GEMMs need the same pairs to a tile, not {self.first.pairs} and {self.second.pairs}."
            )


MAX_SPLIT = 8


def split_to_fill(processors: int, programs: int, steps: int) -> int:
    """The parts of K that give every SM a program, as far as each part keeps two of the `steps`."""
    return max(1, min(math.ceil(processors / programs), steps // 2, MAX_SPLIT))
