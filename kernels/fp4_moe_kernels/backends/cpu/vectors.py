"""Vectors of sixteen numbers as Numba values, so that a kernel reads as ordinary Python.

`Floats` and `Ints` take Python's operators, with a vector on the left or the right and a vector or a number on the
other side. Each float operation is one FP32 rounding. LLVM fits all of this to any processor's registers.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import types
from numba.extending import models, overload, register_model

from fp4_moe_kernels.backends.cpu.compiler import call, operation

LANES = 16
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
F32 = ir.FloatType()

# For annotations: these exist only in compiled code.
Floats: TypeAlias = Any
Ints: TypeAlias = Any
Bytes: TypeAlias = Any


class Vector(types.Type):
    def __init__(self, name: str, element: ir.Type, lanes: int) -> None:
        self.llvm = ir.VectorType(element, lanes)
        super().__init__(name)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


FLOATS = Vector("Floats", F32, LANES)
INTS = Vector("Ints", I32, LANES)
MASK = Vector("Mask", ir.IntType(1), LANES)
BYTES = Vector("Bytes", I8, 4 * LANES)


def constant(element: ir.Type, lanes: int, value: float) -> ir.Constant:
    return ir.VectorType(element, lanes)([value] * lanes)


def broadcast(builder: ir.IRBuilder, value: ir.Value, kind: ir.VectorType) -> ir.Value:
    """`value` in every lane of `kind`. A vector is returned as it is."""
    if isinstance(value.type, ir.VectorType):
        return value
    if isinstance(value.type, ir.IntType):
        value = builder.sitofp(value, F32) if kind.element == F32 else builder.trunc(value, kind.element)
    elif value.type != F32:
        value = builder.fptrunc(value, F32)
    first_lane = builder.insert_element(kind(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first_lane, first_lane, constant(I32, kind.count, 0))


def _locate(builder: ir.IRBuilder, memory: ir.Value, index: ir.Value, kind: ir.Type) -> ir.Value:
    if isinstance(memory.type, ir.IntType):
        memory = builder.inttoptr(memory, I8.as_pointer())
    return builder.bitcast(builder.gep(memory, [index]), kind.as_pointer())


def read(builder: ir.IRBuilder, memory: ir.Value, index: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.load(_locate(builder, memory, index, kind), align=1)


def write(builder: ir.IRBuilder, memory: ir.Value, index: ir.Value, value: ir.Value) -> None:
    builder.store(value, _locate(builder, memory, index, value.type), align=1)


def _vector_among(*kinds: Any) -> Vector | None:
    return next((kind for kind in kinds if kind in (FLOATS, INTS)), None)


def _as_vectors(builder: ir.IRBuilder, *values: ir.Value) -> list[ir.Value]:
    kind = next(value.type for value in values if isinstance(value.type, ir.VectorType))
    return [broadcast(builder, value, kind) for value in values]


def _define_operator(symbol: Any, emit: Callable[..., ir.Value], result: Any) -> None:
    def on_vectors(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
        return emit(builder, *_as_vectors(builder, left, right))

    compiled = operation(result)(on_vectors)

    @overload(symbol, jit_options={"forceinline": True})
    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba compares this signature with the lambda's
        return (lambda left, right: compiled(left, right)) if _vector_among(left, right) else None


def _arithmetic(symbol: Any, on_floats: Any = None, on_ints: Any = None) -> None:
    def emit(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
        if left.type.element == F32:
            return on_floats(builder, left, right)
        return on_ints(builder, left, right)

    _define_operator(symbol, emit, _vector_among)


def _comparison(symbol: Any, spelling: str) -> None:
    def emit(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
        compare = builder.fcmp_ordered if left.type.element == F32 else builder.icmp_signed
        return compare(spelling, left, right)

    _define_operator(symbol, emit, MASK)


_arithmetic(operator.add, on_floats=ir.IRBuilder.fadd, on_ints=ir.IRBuilder.add)
_arithmetic(operator.sub, on_floats=ir.IRBuilder.fsub, on_ints=ir.IRBuilder.sub)
_arithmetic(operator.mul, on_floats=ir.IRBuilder.fmul, on_ints=ir.IRBuilder.mul)
_arithmetic(operator.truediv, on_floats=ir.IRBuilder.fdiv)
_arithmetic(operator.and_, on_ints=ir.IRBuilder.and_)
_arithmetic(operator.or_, on_ints=ir.IRBuilder.or_)
_arithmetic(operator.lshift, on_ints=ir.IRBuilder.shl)
_arithmetic(operator.rshift, on_ints=ir.IRBuilder.ashr)
_comparison(operator.lt, "<")
_comparison(operator.gt, ">")


@operation(FLOATS)
def floats(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """A number in every lane, or the values of `Ints`."""
    if isinstance(value.type, ir.VectorType):
        return builder.sitofp(value, FLOATS.llvm)
    return broadcast(builder, value, FLOATS.llvm)


@operation(INTS)
def ints(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Finite floats, rounded toward zero."""
    return builder.fptosi(x, INTS.llvm)


@operation(INTS)
def bits_of(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return builder.bitcast(x, INTS.llvm)


@operation(FLOATS)
def from_bits(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return builder.bitcast(bits, FLOATS.llvm)


@operation(_vector_among)
def where(builder: ir.IRBuilder, mask: ir.Value, chosen: ir.Value, otherwise: ir.Value) -> ir.Value:
    return builder.select(mask, *_as_vectors(builder, chosen, otherwise))


@operation(_vector_among)
def at_most(builder: ir.IRBuilder, x: ir.Value, limit: ir.Value) -> ir.Value:
    """The smaller of the two in each lane. A NaN in x stays."""
    x, limit = _as_vectors(builder, x, limit)
    compare = builder.fcmp_ordered if x.type.element == F32 else builder.icmp_signed
    return builder.select(compare("<", limit, x), limit, x)


@operation(_vector_among)
def at_least(builder: ir.IRBuilder, x: ir.Value, limit: ir.Value) -> ir.Value:
    """The larger of the two in each lane. A NaN in x stays."""
    x, limit = _as_vectors(builder, x, limit)
    compare = builder.fcmp_ordered if x.type.element == F32 else builder.icmp_signed
    return builder.select(compare(">", limit, x), limit, x)


@operation(FLOATS)
def magnitude(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return call(builder, "llvm.fabs.v16f32", FLOATS.llvm, x)


@operation(FLOATS)
def multiply_add(builder: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    """x * y + z, fused where the processor can."""
    return call(builder, "llvm.fmuladd.v16f32", FLOATS.llvm, *_as_vectors(builder, x, y, z))


@operation(INTS)
def max_across(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """The largest lane of `Ints`, in every lane."""
    return broadcast(builder, call(builder, "llvm.vector.reduce.smax.v16i32", I32, x), INTS.llvm)


@operation(INTS)
def sum_across(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """The sum of `Ints`, in every lane."""
    return broadcast(builder, call(builder, "llvm.vector.reduce.add.v16i32", I32, x), INTS.llvm)


@operation(types.float32)
def total_of(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """The sum of `Floats`, by halves."""
    lanes = LANES
    while lanes > 1:
        lanes //= 2
        low = ir.VectorType(I32, lanes)(list(range(lanes)))
        high = ir.VectorType(I32, lanes)(list(range(lanes, 2 * lanes)))
        x = builder.fadd(builder.shuffle_vector(x, x, low), builder.shuffle_vector(x, x, high))
    return builder.extract_element(x, I32(0))


@operation(types.float32)
def first_lane(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return builder.extract_element(x, I32(0))


# `memory` is an array, whose own elements the index counts, or an address, from which it counts bytes. Nothing
# checks an index.


@operation(FLOATS)
def load_floats(builder: ir.IRBuilder, memory: ir.Value, index: ir.Value) -> ir.Value:
    return read(builder, memory, index, FLOATS.llvm)


@operation(FLOATS)
def load_one_float(builder: ir.IRBuilder, memory: ir.Value, index: ir.Value) -> ir.Value:
    """One FP32 number, in every lane."""
    return broadcast(builder, read(builder, memory, index, F32), FLOATS.llvm)


@operation(types.int32)
def load_one_int32(builder: ir.IRBuilder, memory: ir.Value, index: ir.Value) -> ir.Value:
    return read(builder, memory, index, I32)


@operation(types.int64)
def load_one_int64(builder: ir.IRBuilder, memory: ir.Value, index: ir.Value) -> ir.Value:
    return read(builder, memory, index, ir.IntType(64))


@operation(INTS)
def load_uint8(builder: ir.IRBuilder, memory: ir.Value, index: ir.Value) -> ir.Value:
    return builder.zext(read(builder, memory, index, ir.VectorType(I8, LANES)), INTS.llvm)


@operation(INTS)
def load_uint16(builder: ir.IRBuilder, memory: ir.Value, index: ir.Value) -> ir.Value:
    return builder.zext(read(builder, memory, index, ir.VectorType(I16, LANES)), INTS.llvm)


@operation(types.none)
def store_floats(builder: ir.IRBuilder, memory: ir.Value, index: ir.Value, x: ir.Value) -> None:
    write(builder, memory, index, x)


@operation(types.none)
def store_one_float(builder: ir.IRBuilder, memory: ir.Value, index: ir.Value, x: ir.Value) -> None:
    """Store the first lane."""
    write(builder, memory, index, builder.extract_element(x, I32(0)))


@operation(types.none)
def store_uint16(builder: ir.IRBuilder, memory: ir.Value, index: ir.Value, x: ir.Value) -> None:
    """Store the low 16 bits of each lane."""
    write(builder, memory, index, builder.trunc(x, ir.VectorType(I16, LANES)))


@operation(types.none)
def store_one_uint16(builder: ir.IRBuilder, memory: ir.Value, index: ir.Value, x: ir.Value) -> None:
    """Store the low 16 bits of the first lane."""
    write(builder, memory, index, builder.trunc(builder.extract_element(x, I32(0)), I16))


@operation(types.none)
def prefetch(builder: ir.IRBuilder, memory: ir.Value, index: ir.Value) -> None:
    """Start to bring this cache line in. The index may lie outside the memory."""
    address = _locate(builder, memory, index, I8)
    # The three numbers mean: for reading, into every level of the cache, as data.
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


@operation(types.none)
def keep_loop_rolled(builder: ir.IRBuilder) -> None:
    """LLVM does not unroll a loop that holds assembly, even of no instructions."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
