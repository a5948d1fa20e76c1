import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

from fp4_moe_plugin.serving import cpu
from support.checkpoints import make_tiny
from support.server import LOOPBACK


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Makes each tiny checkpoint once. Tests copy one before they change it."""
    return functools.cache(lambda dialect, **options: make_tiny(tmp_path_factory.mktemp("tiny"), dialect, **options))


@pytest.fixture(scope="session")
def engine():
    """Calls a function of `support.engine` in a process where vLLM runs on the CPU platform."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, LOOPBACK | cpu.ENVIRONMENT):
            pool.submit(int).result()
        yield lambda function, *args: pool.submit(function, *args).result()
