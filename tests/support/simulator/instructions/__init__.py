"""What each instruction does, after NVIDIA's PTX ISA manual. `table.py` says how to add one."""

from support.simulator.instructions import collective, control, floats, integers, moves, tensor_cores  # noqa: F401
from support.simulator.instructions.table import Operation, find_operation

__all__ = ["Operation", "find_operation"]
