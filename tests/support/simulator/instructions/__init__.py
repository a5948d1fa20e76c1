"""What each instruction does, after NVIDIA's PTX ISA manual. `table.py` says how to add one."""

from support.simulator.instructions import (  # noqa: F401
    collective,
    control,
    floats,
    integers,
    moves,
    tcgen05,
    tensor_cores,
)
from support.simulator.instructions.table import Operation, find_operation

__all__ = ["Operation", "find_operation"]
