"""Runs the Hopper and Blackwell kernels' own source in Triton's interpreter.

It adds what the interpreter lacks: Gluon's shared memory, barriers and warp groups (as threads), the PTX
that the kernels embed, correct FP8 and BF16 conversions, a fused `fma`, and NVFP4 `dot_scaled`. Register
layouts and timing are not modelled, so this checks arithmetic, addressing and the barrier protocol only.
"""

import re
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.experimental.gluon._runtime import GluonJITFunction
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from fp4_moe_kernels.formats.codes import E2M1, E4M3, unpack_nibbles
from fp4_moe_kernels.gemm import hopper, hopper_kernel
from fp4_moe_kernels.ops import numerics
from support import ptx

_TORCH = {tl.float32: torch.float32, tl.float16: torch.float16, tl.bfloat16: torch.bfloat16,
          tl.float8e4nv: torch.float8_e4m3fn}  # fmt: skip


def _tensor(data, dtype):
    return tl.tensor(TensorHandle(np.ascontiguousarray(data), dtype), tl.block_type(dtype, list(data.shape)))


def _floats(data, dtype):
    return torch.from_numpy(np.ascontiguousarray(data).view(np.uint8).copy()).view(_TORCH[dtype]).float()


def _convert(_, source, type, rounding=None):
    values, dtype = _floats(source.data, source.dtype.scalar), type.scalar
    if dtype == tl.float8e4nv:
        values = values.clamp(-448, 448)
    raw = values.to(_TORCH[dtype]).view(torch.uint8).numpy()
    return TensorHandle(raw.view(interpreter._get_np_dtype(dtype)), dtype)


def _fma(_, x, y, z):
    exact = x.data.astype(np.float64) * y.data + z.data
    return TensorHandle(exact.astype(np.float32), z.dtype.scalar)


def _inline_asm(asm, constraints, args, dtype, is_pure, pack):
    """Each group of `pack` neighbouring elements fills as many 32-bit registers as it needs."""
    dtypes = list(dtype) if isinstance(dtype, tuple) else [dtype]
    inputs = []
    for arg in args:
        groups = np.ascontiguousarray(arg.handle.data).reshape(-1, pack).view(np.uint32)
        inputs += list(groups.T)
    assert len(re.findall(r"[rf]", constraints)) == len(dtypes) + len(inputs)
    outputs = ptx.run(asm, inputs, len(dtypes))
    shape = args[0].handle.data.shape
    results = [
        _tensor(np.ascontiguousarray(output).view(interpreter._get_np_dtype(kind)).reshape(shape), kind)
        for output, kind in zip(outputs, dtypes, strict=True)
    ]
    return tuple(results) if isinstance(dtype, tuple) else results[0]


def _dot_scaled(real):
    def decode(codes, scales):
        values = E2M1.decode(unpack_nibbles(torch.tensor(codes)))
        return values * E4M3.decode(torch.tensor(scales)).repeat_interleave(16, 1)

    def dot_scaled(_, lhs, lhs_scale, lhs_format, rhs, rhs_scale, rhs_format, fast_math, lhs_pack, rhs_pack, acc):
        if lhs_scale.dtype != tl.float8e4nv:
            return real(_, lhs, lhs_scale, lhs_format, rhs, rhs_scale, rhs_format, fast_math, lhs_pack, rhs_pack, acc)
        left, right = decode(lhs.data, lhs_scale.data), decode(rhs.data.T, rhs_scale.data)
        return TensorHandle(acc.data + (left @ right.T).numpy(), tl.float32)

    return dot_scaled


class Shared:
    """A view of shared memory. It starts out as NaN, to expose reads that come too early."""

    def __init__(self, dtype, data):
        self.dtype, self.data, self.shape = dtype, data, data.shape

    def index(self, i):
        return Shared(self.dtype, self.data[int(i)])

    def slice(self, start, length):
        return Shared(self.dtype, self.data[start : start + length])

    def permute(self, order):
        return Shared(self.dtype, self.data.transpose(order))

    def load(self, layout):
        return _tensor(self.data.copy(), self.dtype)


class Barrier:
    """An mbarrier: `wait(parity)` returns once the phase of that parity is over."""

    changed = threading.Condition()

    def init(self, count):
        self.count, self.pending, self.phase = count, count, 0

    def arrive(self, count=1):
        with self.changed:
            self.pending -= count
            if self.pending == 0:
                self.pending, self.phase = self.count, self.phase ^ 1
                self.changed.notify_all()

    def wait(self, parity):
        with self.changed:
            assert self.changed.wait_for(lambda: self.phase != int(parity), timeout=20), "deadlock"


class Gluon:
    """`gluon.language` as `triton.language` with the layouts dropped."""

    tuple = shared_memory_descriptor = object

    def __getattr__(self, name):
        return (lambda *args: None) if name.endswith("Layout") else getattr(tl, name)

    def arange(self, start, end, layout):
        return tl.arange(start, end)

    def zeros(self, shape, dtype, layout):
        return tl.full(shape, 0, dtype)

    def convert_layout(self, value, layout, assert_trivial=False):
        return value

    def allocate_shared_memory(self, dtype, shape, layout):
        if dtype == tl.int64:
            barriers = [Barrier() for _ in range(shape[0])]
            return SimpleNamespace(index=lambda i: barriers[int(i)])
        data = np.empty(shape, interpreter._get_np_dtype(dtype))
        data.view(np.uint8).fill(0xFF)
        return Shared(dtype, data)

    def warp_specialize(self, partitions, warps, registers):
        def run(function, args):
            with Barrier.changed:  # each runs alone until it has to wait; the interpreter is not thread-safe
                function(*args)

        with ThreadPoolExecutor(len(partitions)) as pool:
            for result in [pool.submit(run, *partition) for partition in partitions]:
                result.result()


def _copy(buffer, pointers, mask=None):
    buffer.data[...] = tl.load(pointers, mask).handle.data  # zeros where masked, as cp.async gives


def _mma(a, b, acc):
    product = _floats(a.handle.data, a.dtype) @ _floats(b.data, b.dtype)
    assert a.dtype == b.dtype
    return _tensor(acc.handle.data + product.numpy(), tl.float32)


def interpret_gluon(module):
    """The module's namespace, with each Gluon function interpreted."""
    names = dict(vars(module), tl=tl, gl=Gluon())
    names["rows_layout"] = names["fragment_layout"] = lambda *args: None
    names["mbarrier"] = SimpleNamespace(
        MBarrierLayout=lambda: None, init=Barrier.init, wait=Barrier.wait, arrive=Barrier.arrive
    )
    names["async_copy"] = SimpleNamespace(
        async_copy_global_to_shared=_copy, mbarrier_arrive=lambda barrier, increment_count: barrier.arrive(128)
    )
    names["hopper"] = SimpleNamespace(fence_async_shared=lambda: None, warpgroup_mma=_mma)
    for name, value in vars(module).items():
        if isinstance(value, GluonJITFunction):
            names[name] = InterpretedFunction(types.FunctionType(value.fn.__code__, names))
    return names


@contextmanager
def emulating():
    with ExitStack() as stack:
        for owner, name, value in (
            (hopper, "hopper_gemm_kernel", interpret_gluon(hopper_kernel)["hopper_gemm_kernel"]),
            (numerics, "gdc_wait", lambda: None),
            (numerics, "gdc_launch_dependents", lambda: None),
            (tl, "inline_asm_elementwise", _inline_asm),
            (tl.block_type, "layout", None),
            (InterpreterBuilder, "create_fp_to_fp", _convert),
            (InterpreterBuilder, "create_fp_trunc", _convert),
            (InterpreterBuilder, "create_fp_ext", _convert),
            (InterpreterBuilder, "create_fma", _fma),
            (InterpreterBuilder, "create_dot_scaled", _dot_scaled(InterpreterBuilder.create_dot_scaled)),
        ):
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        stack.enter_context(mock.patch("fp4_moe_kernels.ops.quantize.divide_rows", numerics.divide_rows_fused))
        yield
