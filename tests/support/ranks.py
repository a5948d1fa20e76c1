"""Real processes joined by gloo on loopback, kept alive so that each test pays no start-up."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

SIZE = 8
_GROUPS = {}


def _join(path, rank):
    from support.interpreter import call_device_functions_quickly

    torch.set_num_threads(1)
    call_device_functions_quickly()
    dist.init_process_group("gloo", f"file://{path}", timedelta(seconds=60), SIZE, rank)
    _GROUPS.update({size: dist.new_group(range(size), timedelta(seconds=60)) for size in (2, 4, SIZE)})


def _call(function, size, *args):
    return function(_GROUPS[size], dist.get_rank(), size, *args)


@contextlib.contextmanager
def ranks(path):
    """`run(size, function, *args)` calls `function(group, rank, size, *args)` on each rank, for their results."""
    # All ranks are forked from one fresh process, so that they pay for these imports once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fp4_moe_kernels.backends.cpu.layer", "pytest", "torch._inductor.config"])
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(SIZE)]
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES=""):
            started = [pool.submit(_join, path, rank) for rank, pool in enumerate(pools)]
        for future in started:
            future.result()
        yield lambda size, function, *args: [
            future.result() for future in [pool.submit(_call, function, size, *args) for pool in pools[:size]]
        ]
