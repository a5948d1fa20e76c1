"""What an instruction is given. A vector `{a, b}` or a pair `a|b` is a plain tuple of these."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False, slots=True)
class Register:
    """Compared by identity, since each block of inline assembly may declare a name again."""

    name: str
    storage: np.dtype


@dataclass(frozen=True, slots=True)
class Immediate:
    """An integer, the bits of a float, or a label as the index of its instruction."""

    value: int


@dataclass(frozen=True, slots=True)
class Address:
    base: Register | Immediate
    offset: int


SINK = Register("_", np.dtype(np.uint64))  # for a result that nothing reads
SPECIAL = {
    name: Register(name, np.dtype(np.uint32))
    for name in ("%tid.x", "%laneid", "%ctaid.x", "%ctaid.y", "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z")
}


def as_vector(operand):
    return operand if isinstance(operand, tuple) else (operand,)
