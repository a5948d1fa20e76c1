"""Passing arguments to a kernel at little cost.

Numba inspects and converts every array on every call, and PyTorch takes as long again to make it one. For a layer's
two dozen arrays that is a third of the time of one token. So what stays the same is converted once, and a batch's
tensors go by address.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

from fp4_moe_kernels.backends.cpu.compiler import entry

_MOST_BYTES = 2048  # of a converted tuple


class _ConvertedType(types.Type):
    def __init__(self, inner: types.Type) -> None:
        self.inner = inner
        super().__init__(f"Converted[{inner}]")


register_model(_ConvertedType)(models.OpaqueModel)


class Converted:
    """A tuple of arrays and numbers in the form that compiled code uses. There, `contents` gives the tuple back."""

    def __init__(self, value: tuple[Any, ...]) -> None:
        self.value = value  # keeps the arrays alive
        self._numba_type_ = _ConvertedType(numba.typeof(value))
        self._memory = np.empty(_MOST_BYTES, dtype=np.uint8)
        self.address = self._memory.ctypes.data
        _convert(value, self._memory)


@unbox(_ConvertedType)
def _unbox_converted(_kind: Any, python_object: ir.Value, unboxing: Any) -> NativeValue:
    address = unboxing.pyapi.object_getattr_string(python_object, "address")
    pointer = unboxing.pyapi.long_as_voidptr(address)
    unboxing.pyapi.decref(address)
    return NativeValue(pointer)


@intrinsic
def _store(_typing_context: Any, value: Any, memory: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> ir.Value:
        assert context.get_abi_sizeof(values[0].type) <= _MOST_BYTES
        data = context.make_array(memory)(context, builder, values[1]).data
        builder.store(values[0], builder.bitcast(data, values[0].type.as_pointer()))
        return context.get_dummy_value()

    return types.none(value, memory), generate


@entry
def _convert(value: tuple[Any, ...], memory: np.ndarray) -> None:
    _store(value, memory)


@intrinsic
def contents(_typing_context: Any, converted: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> ir.Value:
        return builder.load(builder.bitcast(values[0], context.get_value_type(converted.inner).as_pointer()))

    return converted.inner(converted), generate
