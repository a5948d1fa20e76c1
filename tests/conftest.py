import inspect
import os

import pytest
import torch
from hypothesis import settings

from support.processes import run_simulated, start_process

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


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """A `simulated` test runs in a process where Triton compiles, so its arguments must pickle."""
    if not pyfuncitem.get_closest_marker("simulated"):
        return None
    names = inspect.signature(pyfuncitem.function).parameters
    run_simulated(pyfuncitem.function, {name: pyfuncitem.funcargs[name] for name in names})
    return True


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
    with start_process({"TRITON_INTERPRET": "0"}) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()
