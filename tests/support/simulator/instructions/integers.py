"""Integer arithmetic, logic and bit fields."""

import numpy as np

from support.simulator.instructions.table import instruction
from support.simulator.numbers import INTEGERS
from support.simulator.operands import Immediate

NUMBER = r"(?P<type>[su](16|32|64))"
BITS = r"(?P<type>b16|b32|b64|pred)"
ELEMENTWISE = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "rem": np.fmod,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # towards zero
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}
COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


@instruction(rf"(?P<name>add|sub|min|max|neg|abs|div|rem)\.{NUMBER}")
@instruction(r"(?P<name>add|min|max)\.(?P<type>[su]16x2)")
@instruction(rf"(?P<name>and|or|xor|not)\.{BITS}")
def elementwise(warp, result, *sources, name, type):
    warp.write(result, ELEMENTWISE[name](*[warp.read(source, type) for source in sources]), type)


@instruction(r"(?P<name>min|max)\.relu\.s32")
def extreme_from_zero(warp, result, a, b, *, name):
    warp.write(result, np.maximum(ELEMENTWISE[name](warp.read(a, "s32"), warp.read(b, "s32")), 0), "s32")


@instruction(rf"(mul|mad)\.(?P<part>lo)\.{NUMBER}")
@instruction(r"(mul|mad)\.(?P<part>hi|wide)\.(?P<type>[su](16|32))")
def multiply(warp, result, a, b, addend=None, *, part, type):
    bits = int(type[1:])
    wide_type = f"{type[0]}{min(64, 2 * bits)}"
    product = warp.read(a, type).astype(INTEGERS[wide_type]) * warp.read(b, type)
    if part == "hi":
        product >>= bits
    result_type = wide_type if part == "wide" else type
    if addend is not None:
        product += warp.read(addend, result_type)
    warp.write(result, product, result_type)


@instruction(r"(?P<name>shl|shr)\.(?P<type>[bsu](16|32|64))")
def shift(warp, result, source, amount, *, name, type):
    """Like PTX, NumPy shifts everything out when the amount exceeds the width."""
    values = warp.read(source, type)
    if isinstance(amount, Immediate):
        places = min(amount.value, 64)
    else:
        places = np.minimum(warp.read(amount, "u32"), 64).astype(values.dtype)
    warp.write(result, values << places if name == "shl" else values >> places, type)


@instruction(r"shf\.(?P<direction>l|r)\.wrap\.b32")
def funnel_shift(warp, result, low, high, amount, *, direction):
    both = warp.read(high, "b32").astype(np.uint64) << 32 | warp.read(low, "b32")
    places = warp.read(amount, "u32") & 31
    warp.write(result, both << places >> 32 if direction == "l" else both >> places, "b32")


@instruction(r"bfe\.(?P<type>[su](32|64))")
def extract_field(warp, result, source, start, length, *, type):
    """The field moves to the top and back down, which extends its sign if the type has one."""
    values = warp.read(source, type)
    first = warp.read(start, "u8").astype(values.dtype)
    above = np.maximum(int(type[1:]) - first.astype(int) - warp.read(length, "u8"), 0).astype(values.dtype)
    warp.write(result, values << above >> above >> first, type)


@instruction(r"bfi\.(?P<type>b32|b64)")
def insert_field(warp, result, field, base, start, length, *, type):
    first = warp.read(start, "u8")
    mask = ((np.uint64(1) << warp.read(length, "u8")) - 1) << first
    warp.write(result, warp.read(base, type) & ~mask | warp.read(field, type) << first & mask, type)


@instruction(r"popc\.(?P<type>b32|b64)")
def population_count(warp, result, source, *, type):
    warp.write(result, np.bitwise_count(warp.read(source, type)), "u32")


@instruction(r"prmt\.b32")
def permute_bytes(warp, result, low, high, selector):
    """Each nibble of the selector picks one of eight bytes. With its top bit set, it picks that byte's sign."""
    table = np.stack([warp.read(low, "b32"), warp.read(high, "b32")], axis=1).view(np.int8)
    nibbles = warp.read(selector, "b32")[:, None] >> np.array([0, 4, 8, 12])
    picked = table[np.arange(len(table))[:, None], nibbles & 7]
    warp.write(result, np.where(nibbles & 8, picked >> 7, picked).view(np.uint32)[:, 0], "b32")


@instruction(r"lop3\.b32")
def logic_by_table(warp, result, first, second, third, table):
    a, b, c = (warp.read(source, "b32") for source in (first, second, third))
    bits = np.zeros_like(a)
    for row in range(8):
        if table.value >> row & 1:
            bits |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    warp.write(result, bits, "b32")


@instruction(r"setp\.(?P<relation>eq|ne|lt|le|gt|ge)\.(?P<type>[bsu](16|32|64))")
def compare(warp, result, a, b, *, relation, type):
    warp.write(result, COMPARISONS[relation](warp.read(a, type), warp.read(b, type)), "pred")


@instruction(r"cvt\.(?P<to>[su]\d+)\.(?P<type>[su]\d+)")
def convert(warp, result, source, *, to, type):
    warp.write(result, warp.read(source, type), to)
