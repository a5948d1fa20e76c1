"""The two operations that are written for each kind of processor: decoding FP4 weights, and their dot products.

Twice an E2M1 value v is a small integer, so a block's dot product is exact in integers. x86 multiplies unsigned
by signed bytes, so a weight is decoded to 2 v + `WEIGHT_OFFSET`, and the caller takes the offset out again.

A block of weights is 16 inputs of 16 outputs, in two 64-byte lines. Each 32-bit lane of a line holds eight
consecutive codes of one output, as the checkpoint packs them. Decoding gives four vectors with four inputs in each
lane: the low and the high nibbles of the first line, then those of the second.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target

from fp4_moe_kernels.backends.cpu.compiler import call, operation
from fp4_moe_kernels.backends.cpu.vectors import BYTES, I8, I16, I32, INTS, LANES, broadcast, constant, read, write

WEIGHT_OFFSET = 12
BLOCK_BYTES = 128  # of a block of weights
_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12)
_DECODED = [WEIGHT_OFFSET + value for value in _DOUBLED] + [WEIGHT_OFFSET - value for value in _DOUBLED]
_INPUT_ORDER = [0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15]  # of the decoded weights


@dataclass(frozen=True)
class Form:
    """The instructions for one kind of processor.

    needs: LLVM's names of the features that it uses. register_bytes: how much it handles at once.
    look_up: bytes from 0 to 15, to their entries in `_DECODED`.
    add_products: (sums, unsigned bytes, signed bytes) to new sums. Each 32-bit lane gets its own four products.
    sum_type: of those sums. With 16 bits, a lane holds two; a block's eight products in each, of at most 24 * 128, fit.
    widen: those sums as one 32-bit number a lane, times 2^shift.
    """

    name: str
    needs: tuple[str, ...]
    register_bytes: int
    look_up: Callable[[ir.IRBuilder, ir.Value], ir.Value]
    add_products: Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value], ir.Value]
    sum_type: ir.IntType
    widen: Callable[[ir.IRBuilder, ir.Value, int], ir.Value]


def _shuffle_bytes(instruction: str, builder: ir.IRBuilder, codes: ir.Value) -> ir.Value:
    return call(builder, instruction, codes.type, codes.type(_DECODED * (codes.type.count // 16)), codes)


def _compute_bytes(builder: ir.IRBuilder, codes: ir.Value) -> ir.Value:
    """The doubled size of code c from 0 to 7 is c + max(c - 4, 0) + 2 * max(c - 6, 0)."""
    number = functools.partial(constant, I8, codes.type.count)
    size = builder.and_(codes, number(7))

    def excess_over(limit: int) -> ir.Value:
        is_over = builder.icmp_unsigned(">", size, number(limit))
        return builder.select(is_over, builder.sub(size, number(limit)), number(0))

    doubled = builder.add(builder.add(size, excess_over(4)), builder.shl(excess_over(6), number(1)))
    is_negative = builder.icmp_unsigned(">", codes, number(7))
    return builder.add(number(WEIGHT_OFFSET), builder.select(is_negative, builder.neg(doubled), doubled))


def _add_products_vnni(builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, values: ir.Value) -> ir.Value:
    operands = [builder.bitcast(operand, sums.type) for operand in (weights, values)]
    return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}", sums.type, sums, *operands)


def _widen_vnni(builder: ir.IRBuilder, sums: ir.Value, shift: int) -> ir.Value:
    return builder.shl(sums, constant(I32, sums.type.count, shift))


def _add_products_avx2(builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, values: ir.Value) -> ir.Value:
    """The empty assembly keeps LLVM from regrouping the sums, which needs more registers than there are."""
    sums = builder.add(sums, call(builder, "llvm.x86.avx2.pmadd.ub.sw", sums.type, weights, values))
    return builder.asm(ir.FunctionType(sums.type, [sums.type]), "", "=x,0", [sums], side_effect=True)


def _widen_avx2(builder: ir.IRBuilder, sums: ir.Value, shift: int) -> ir.Value:
    return call(builder, "llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), sums, constant(I16, 16, 1 << shift))


def _add_products_plain(builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, values: ir.Value) -> ir.Value:
    """From the even and the odd bytes of 16-bit lanes."""
    eight = constant(I16, sums.type.count, 8)
    weights = builder.bitcast(weights, sums.type)
    values = builder.bitcast(values, sums.type)
    even_weights = builder.lshr(builder.shl(weights, eight), eight)
    even = builder.mul(even_weights, builder.ashr(builder.shl(values, eight), eight))
    odd = builder.mul(builder.lshr(weights, eight), builder.ashr(values, eight))
    return builder.add(sums, builder.add(even, odd))


def _widen_plain(builder: ir.IRBuilder, sums: ir.Value, shift: int) -> ir.Value:
    lanes = sums.type.count // 2
    sixteen = constant(I32, lanes, 16)
    pairs = builder.bitcast(sums, sixteen.type)
    wide = builder.add(builder.ashr(builder.shl(pairs, sixteen), sixteen), builder.ashr(pairs, sixteen))
    return builder.shl(wide, constant(I32, lanes, shift))


_look_up_avx2 = functools.partial(_shuffle_bytes, "llvm.x86.avx2.pshuf.b")
_look_up_avx512 = functools.partial(_shuffle_bytes, "llvm.x86.avx512.pshuf.b.512")

FORMS = (  # the fastest first
    Form(
        name="avx512-vnni",
        needs=("avx512f", "avx512bw", "avx512vnni"),
        register_bytes=64,
        look_up=_look_up_avx512,
        add_products=_add_products_vnni,
        sum_type=I32,
        widen=_widen_vnni,
    ),
    Form(
        name="avx-vnni",
        needs=("avx2", "avxvnni"),
        register_bytes=32,
        look_up=_look_up_avx2,
        add_products=_add_products_vnni,
        sum_type=I32,
        widen=_widen_vnni,
    ),
    Form(
        name="avx2",
        needs=("avx2",),
        register_bytes=32,
        look_up=_look_up_avx2,
        add_products=_add_products_avx2,
        sum_type=I16,
        widen=_widen_avx2,
    ),
    Form(
        name="plain",
        needs=(),
        register_bytes=64,
        look_up=_compute_bytes,
        add_products=_add_products_plain,
        sum_type=I16,
        widen=_widen_plain,
    ),
)


def active_form() -> Form:
    """The best form for the processor that Numba compiles for: this one, unless `NUMBA_CPU_FEATURES` is set."""
    _triple, _name, features = cpu_target.target_context.codegen().magic_tuple()
    return next(form for form in FORMS if all(f"+{feature}" in features.split(",") for feature in form.needs))


def _lanes(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, lanes: range | list[int]) -> ir.Value:
    return builder.shuffle_vector(left, right, ir.VectorType(I32, len(lanes))(list(lanes)))


def _split(builder: ir.IRBuilder, vector: ir.Value, size: int) -> list[ir.Value]:
    starts = range(0, vector.type.count, size)
    return [_lanes(builder, vector, vector, range(start, start + size)) for start in starts]


def _join(builder: ir.IRBuilder, parts: list[ir.Value]) -> ir.Value:
    """One or two registers as one vector."""
    if len(parts) == 1:
        return parts[0]
    return _lanes(builder, parts[0], parts[1], range(2 * parts[0].type.count))


@operation(types.UniTuple(BYTES, 4))
def decode_block(builder: ir.IRBuilder, codes: ir.Value, index: ir.Value) -> ir.Value:
    """The block of weights that starts at this byte."""
    form = active_form()
    decoded = []
    for line in (0, 64):
        packed = read(builder, codes, builder.add(index, index.type(line)), INTS.llvm)
        for shift in (0, 4):
            nibbles = builder.and_(builder.lshr(packed, constant(I32, LANES, shift)), constant(I32, LANES, 0x0F0F0F0F))
            registers = _split(builder, builder.bitcast(nibbles, BYTES.llvm), form.register_bytes)
            decoded.append(_join(builder, [form.look_up(builder, register) for register in registers]))
    return cgutils.pack_array(builder, decoded)


@operation(types.none)
def store_values(builder: ir.IRBuilder, row: ir.Value, index: ir.Value, values: ir.Value) -> None:
    """The low bytes of a block's 16 `Ints`, in the order that the dot products read them."""
    low_bytes = builder.trunc(values, ir.VectorType(I8, LANES))
    write(builder, row, index, _lanes(builder, low_bytes, low_bytes, _INPUT_ORDER))


def _dot(builder: ir.IRBuilder, weights: ir.Value, row: ir.Value, index: ir.Value, shift: int) -> ir.Value:
    form = active_form()
    size = form.register_bytes
    zeros = constant(form.sum_type, lanes=8 * size // form.sum_type.width, value=0)
    sums = [zeros] * (BYTES.llvm.count // size)  # one for each register that a vector takes
    for step in range(4):
        four_values = read(builder, row, builder.add(index, index.type(4 * step)), I32)
        values = builder.bitcast(
            broadcast(builder, four_values, ir.VectorType(I32, size // 4)), ir.VectorType(I8, size)
        )
        for part, register in enumerate(_split(builder, builder.extract_value(weights, step), size)):
            sums[part] = form.add_products(builder, sums[part], register, values)
    return _join(builder, [form.widen(builder, part, shift) for part in sums])


@operation(INTS)
def dot(builder: ir.IRBuilder, weights: ir.Value, row: ir.Value, index: ir.Value) -> ir.Value:
    """Each output's dot product of a decoded block with the 16 signed bytes at `index`."""
    return _dot(builder, weights, row, index, shift=0)


@operation(INTS)
def dot_times_256(builder: ir.IRBuilder, weights: ir.Value, row: ir.Value, index: ir.Value) -> ir.Value:
    """As `dot`, for the high bytes of 16-bit values."""
    return _dot(builder, weights, row, index, shift=8)
