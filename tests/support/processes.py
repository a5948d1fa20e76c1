"""Triton and vLLM fix their mode when they are imported, so a test that needs another runs in another process."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest


def start_process(environment):
    """An executor with one worker, which is already running."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, environment):
        pool.submit(int).result()
    return pool


@functools.cache
def _simulator_process():
    return start_process({"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"})


def run_simulated(test, arguments):
    """Call a test function in the process that is kept for the simulator."""
    if reason := _simulator_process().submit(_call_test, test, arguments).result():
        pytest.skip(reason)


def _call_test(test, arguments):
    """The reason, if it skips. pytest's own exceptions cannot be pickled."""
    try:
        test(**arguments)
    except pytest.skip.Exception as skip:
        return skip.msg
    except pytest.fail.Exception as failure:
        raise AssertionError(failure.msg) from None
    return None
