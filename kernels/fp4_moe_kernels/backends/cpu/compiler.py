"""The three ways in which this backend's code is compiled: entries, their helpers, and single operations."""

import inspect
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from fp4_moe_kernels.sources import source_digest

# The kernels allocate nothing. Without Numba's runtime, threads do not fight over the arrays' reference counts.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

# Decorators for helpers, which only compiled code calls: copied into each caller, or kept as one function.
inlined = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
outlined = numba.njit(no_cpython_wrapper=True, **_OPTIONS)


def entry(function: Callable[..., Any]) -> Any:
    """A kernel that Python calls. It is compiled on first use, and kept on disk for this processor and source."""
    function.__qualname__ += f"_{source_digest()}"
    return numba.njit(cache=True, nogil=True, **_OPTIONS)(function)


def operation(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *LLVM values)` callable from compiled code. An array arrives as its data pointer.

    result: the Numba type of the result, or a function from the arguments' types to it.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
            arguments = []
            for kind, value in zip(signature.args, values, strict=True):
                if isinstance(kind, types.Array):
                    arguments.append(context.make_array(kind)(context, builder, value).data)
                else:
                    arguments.append(value)
            emitted = emit(builder, *arguments)
            return context.get_dummy_value() if emitted is None else emitted

        def resolve(_context: Any, *kinds: Any) -> Any:
            returned = result if isinstance(result, types.Type) else result(*kinds)
            return None if returned is None else (returned(*kinds), generate)

        resolve.__name__ = emit.__name__
        resolve.__doc__ = emit.__doc__
        resolve.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        return intrinsic(resolve)

    return decorate


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic or a C function."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)
