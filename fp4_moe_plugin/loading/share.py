"""The part of a layer that one rank holds, under expert and tensor parallelism."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fp4_moe_kernels.formats.spec import FORMATS, round_up


@dataclass(frozen=True)
class Share:
    """One rank's experts, and its slice of each one's intermediate size.

    expert_map: for each expert, its index on this rank, or -1. It may run on past the layer's experts, for a load
        balancer's spare copies, which repeat the first experts.
    """

    expert_map: Sequence[int]
    tp_rank: int = 0
    tp_size: int = 1

    @property
    def num_local(self) -> int:
        return max(self.expert_map) + 1

    def holds(self, expert: int) -> bool:
        return self.expert_map[expert] >= 0

    def cut(self, tensor: Tensor, axis: int, intermediate: int) -> tuple[Tensor, list[int]]:
        """This rank's slice of `tensor`, and the shape that every rank pads its slice to.

        `axis` runs along the intermediate size, in values, in bytes of packed codes or in blocks.
        """
        length = tensor.shape[axis]
        padded_length = width_per_rank(intermediate, self.tp_size) * length // intermediate
        start = min(self.tp_rank * padded_length, length)
        padded_shape = list(tensor.shape)
        padded_shape[axis] = padded_length
        return tensor.narrow(axis, start, min(padded_length, length - start)), padded_shape


def width_per_rank(intermediate: int, tp_size: int) -> int:
    """Each rank's intermediate size. It is whole blocks of either format, so the last ranks' may end in padding."""
    block = FORMATS["mxfp4"].block
    if intermediate % block:
        block = FORMATS["nvfp4"].block
    return round_up(math.ceil(intermediate / tp_size), block)
