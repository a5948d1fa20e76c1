"""Sharing a kernel's work among threads.

The threads are PyTorch's own OpenMP team. They spin for a while after each of its operations, so a second pool
would have to fight them for the cores. A kernel enters the team once. Inside, threads claim work as they go, and
wait only for work that is under way, never for a thread that has not arrived.
"""

import ctypes
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from fp4_moe_kernels.backends.cpu.compiler import call, inlined, operation
from fp4_moe_kernels.backends.cpu.vectors import I8, I32

for _name in ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "omp_get_wtime", "sched_yield"):
    binding.add_symbol(_name, ctypes.cast(getattr(ctypes.CDLL(None), _name), ctypes.c_void_p).value)

thread_number = types.ExternalFunction("omp_get_thread_num", types.int32())
team_size = types.ExternalFunction("omp_get_num_threads", types.int32())
seconds = types.ExternalFunction("omp_get_wtime", types.float64())
_yield_core = types.ExternalFunction("sched_yield", types.int32())

# The int64 counters of one phase of work: from `new_progress`, or a zeroed array of `PROGRESS_SIZE`.
# The items claimed and the items done are counted in different cache lines.
Progress: TypeAlias = Any
PROGRESS_SIZE = 16
_CLAIMED = 0
_DONE = 8
_WORKED = 9  # nanoseconds, of the calling thread
_SPINS = 20_000  # some microseconds, after which the awaited thread may well need this very core


@intrinsic
def run_in_team(typing_context: Any, function: Any, argument: Any, threads: Any) -> Any:
    """Call the compiled `function(argument)` on each of so many threads, and return when all have."""
    inner = function.get_call_type(typing_context, (argument,), {})

    def generate(context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> ir.Value:
        shared = cgutils.alloca_once_value(builder, values[1])
        pointer = I8.as_pointer()
        start = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [pointer]), "start_of_thread")
        start.linkage = "internal"
        body = ir.IRBuilder(start.append_basic_block())
        compiled = function.dispatcher.overloads[inner.args]
        context.add_linking_libs([compiled.library])
        loaded = body.load(body.bitcast(start.args[0], shared.type))
        context.call_internal_no_propagate(body, compiled.fndesc, inner, [loaded])
        body.ret_void()
        count = builder.trunc(values[2], I32)
        call(builder, "GOMP_parallel", ir.VoidType(), start, builder.bitcast(shared, pointer), count, I32(0))
        return context.get_dummy_value()

    return types.none(function, argument, types.int64), generate


@intrinsic
def new_progress(_typing_context: Any) -> Any:
    """Counters that last until the calling function returns."""

    def generate(context: Any, builder: ir.IRBuilder, _signature: Any, _values: Any) -> ir.Value:
        counters = cgutils.alloca_once_value(builder, ir.ArrayType(ir.IntType(64), PROGRESS_SIZE)(None))
        return builder.bitcast(counters, ir.IntType(64).as_pointer())

    return types.CPointer(types.int64)(), generate


@operation(types.int64)
def _fetch_add(builder: ir.IRBuilder, counters: ir.Value, index: ir.Value, amount: ir.Value) -> ir.Value:
    return builder.atomic_rmw("add", builder.gep(counters, [index]), amount, "acq_rel")


@operation(types.int64)
def _fetch(builder: ir.IRBuilder, counters: ir.Value, index: ir.Value) -> ir.Value:
    return builder.load_atomic(builder.gep(counters, [index]), "acquire", align=8)


@inlined
def share_out(
    work_on: Callable[[Any, range], None], job: Any, total: int, largest_share: int, progress: Progress
) -> None:
    """Do one phase of work. Every thread of the team calls this, and it returns when all `total` items are done.

    work_on: a compiled function. `work_on(job, items)` does a range of at most `largest_share` items.
    """
    began = seconds()
    done = 0
    while True:
        items = _claim(progress, total, largest_share)
        if len(items) == 0:
            break
        work_on(job, items)
        done += len(items)
    if thread_number() == 0:
        progress[_WORKED] = int((seconds() - began) * 1e9)
    _fetch_add(progress, _DONE, done)
    _wait_until_done(progress, total)


@inlined
def _claim(progress: Progress, total: int, largest_share: int) -> range:
    """The next items for this thread; none when all are taken. Shares shrink, so that the threads end together."""
    unclaimed = total - _fetch(progress, _CLAIMED)
    share = max(1, min(largest_share, unclaimed // (2 * team_size())))
    first = _fetch_add(progress, _CLAIMED, share)
    return range(first, min(first + share, total))


@inlined
def _wait_until_done(progress: Progress, total: int) -> None:
    spins = 0
    while _fetch(progress, _DONE) < total:
        spins += 1
        if spins > _SPINS:
            _yield_core()


@inlined
def seconds_worked(progress: Progress) -> float:
    """How long the thread that entered the team worked in this phase. A kernel returns it to the `Governor`."""
    return progress[_WORKED] * 1e-9


class Governor:
    """Halves the team for a while when other processes want its cores.

    OpenMP's own barriers spin. If two of its threads share a core, each barrier costs a whole time slice, which is
    dozens of times a small batch's work. So the time that the calling thread waits is held against the time that
    it works.
    """

    _FREE_WAIT = 2e-4  # seconds of each call: sleeping threads take that long to wake
    _PATIENCE = 0.02  # seconds of further waiting, beyond half of the work, before the team shrinks
    _RESPITE = 0.5  # seconds until the whole team is tried again

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.team_size: int | None = None  # by default, as many threads as PyTorch has
        self._clock = clock
        self._lost = 0.0
        self._limit = 1
        self._limited_until = 0.0

    @property
    def threads(self) -> int:
        """Those of the whole team."""
        return self.team_size or torch.get_num_threads()

    def run(self, kernel: Callable[..., float], *arguments: Any) -> None:
        """`kernel(*arguments, threads)` returns the seconds that the calling thread spent working."""
        threads = self.threads
        began = self._clock()
        if began < self._limited_until:
            threads = min(threads, self._limit)
        worked = kernel(*arguments, threads)
        if threads == 1:
            return
        ended = self._clock()
        waited = ended - began - worked
        self._lost = max(0.0, self._lost + waited - worked / 2 - self._FREE_WAIT)
        if self._lost > self._PATIENCE:
            self._lost = 0.0
            self._limit = threads // 2
            self._limited_until = ended + self._RESPITE


GOVERNOR = Governor()
