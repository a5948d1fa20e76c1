r"""The table of instructions. To add one:

    @instruction(r"popc\.(?P<type>b32|b64)")
    def population_count(warp, result, source, *, type):
        warp.write(result, np.bitwise_count(warp.read(source, type)), "u32")

The function gets the operands in PTX's order, and the pattern's named groups as keywords. The pattern must match
the whole opcode, so list only the modifiers that the function honours: any other then stops the kernel from loading.
Prove it on a plain Triton kernel in tests/kernels/test_simulator.py.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Operation:
    execute: Callable
    whole_warp: bool  # threads wait at it until all 32 are there
    yields: bool  # it may jump, sleep or wake others, so the grid chooses afresh who runs next


_TABLE: dict[str, Operation] = {}


def instruction(pattern, whole_warp=False, yields=False):
    def register(function):
        _TABLE[pattern] = Operation(function, whole_warp, yields)
        return function

    return register


@functools.cache
def find_operation(opcode):
    """None if the simulator lacks it."""
    opcode = opcode.replace("shared::cta", "shared")
    found = [
        replace(operation, execute=functools.partial(operation.execute, **match.groupdict()))
        for pattern, operation in _TABLE.items()
        if (match := re.fullmatch(pattern, opcode))
    ]
    assert len(found) <= 1, f"several patterns match {opcode}"
    return found[0] if found else None
