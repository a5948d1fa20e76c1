import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:  # before anything imports Triton
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device, and this machine has none")


@pytest.fixture(scope="session")
def device():
    """Where Triton kernels run: the GPU, or else the interpreter."""
    return torch.device("cuda:0" if HAS_GPU else "cpu")


@pytest.fixture(scope="session", autouse=True)
def _quick_interpreter():
    if not HAS_GPU:
        from support.interpreter import call_device_functions_quickly

        call_device_functions_quickly()


@pytest.fixture(scope="session")
def compiler():
    """Calls a function in a process where Triton compiles instead of interpreting."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            pool.submit(int).result()
        yield lambda function, *args: pool.submit(function, *args).result()
