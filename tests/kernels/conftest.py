"""Fixtures that run a test on each GEMM: on the GPU that it is written for, or else in the simulator."""

import pytest
import torch

from support.subjects import GEMMS, SIMULATED_ON, Builder


@pytest.fixture(params=list(GEMMS))
def gemm(request):
    return request.param


@pytest.fixture
def build(gemm, device):
    return Builder(gemm, device)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """A case that `build` would simulate is slow, unless a `sample` mark of its test names its parameters."""
    if torch.cuda.is_available():
        return
    for item in items:
        if "build" in item.fixturenames and item.callspec.params["gemm"] in SIMULATED_ON:
            item.add_marker("simulated")
            if not any(mark.kwargs.items() <= item.callspec.params.items() for mark in item.iter_markers("sample")):
                item.add_marker("slow")
