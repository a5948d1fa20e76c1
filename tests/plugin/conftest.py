import functools
import multiprocessing
import os
import random
import shutil
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from fp4_moe_plugin.cli import main
from fp4_moe_plugin.serving.vllm import cpu
from support import cuda_platform
from support.checkpoints import make_tiny
from support.families import make_family
from support.processes import start_process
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


@pytest.fixture(scope="session")
def cuda_engine():
    """Likewise, on vLLM's CUDA platform."""
    if torch.cuda.is_available():
        pytest.skip("the server tests use this machine's real CUDA platform")
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler, to stand in for NVIDIA's driver library")
    with start_process(LOOPBACK | cuda_platform.ENVIRONMENT) as pool:
        yield lambda function, *arguments: pool.submit(cuda_platform.call, function, *arguments).result()


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """An unquantized Qwen3-MoE with a tokenizer."""
    folder = tmp_path_factory.mktemp("source")
    make_family(folder, "qwen3_moe")
    return folder


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    words = random.Random(0).choices(["the", "expert", "routes", "four", "bits", "to", "a", "token.\n"], k=900)
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(" ".join(words))
    return path


@pytest.fixture
def cli(capfd):
    """Runs `fp4-moe` in this process, for (standard output, its error message or None)."""

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        return capfd.readouterr().out, exit.value.code or None

    return run
