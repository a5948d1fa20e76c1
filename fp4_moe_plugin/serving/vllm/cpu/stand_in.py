"""A Python function in the place of a Triton kernel."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class StandIn:
    """`function` takes the kernel's arguments, and does the work of the whole grid."""

    function: Callable[..., None]

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return self.function
