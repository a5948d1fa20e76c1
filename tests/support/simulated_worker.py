"""A vLLM worker extension: the plugin's kernels are compiled for sm_90 and executed in the simulator.

The server must start with TRITON_INTERPRET=0. Each launch adds its kernel's name to the file LAUNCH_LOG.
"""

import functools
import os
from pathlib import Path

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from support.simulator.driver import install

_compile_and_run = JITFunction.run
_interpreted = functools.cache(interpreter.InterpretedFunction)


def _run(kernel, *arguments, **options):
    """vLLM's own kernels stay in the interpreter, where the CPU platform has them."""
    if kernel.fn.__module__.startswith("fp4_moe_kernels."):
        return _compile_and_run(kernel, *arguments, **options)
    patches = interpreter._patch_lang(tl.sum.fn)  # a call to `tl.sum` or its like would make these and leave them
    try:
        return _interpreted(kernel.fn).run(*arguments, **options)
    finally:
        patches.restore()


def _log_launch(name, text):
    with Path(os.environ["LAUNCH_LOG"]).open("a") as log:
        log.write(f"{name}\n")
    return text


def _call_in_interpreter(function, *arguments, **options):
    return _interpreted(function.fn)(*arguments, **options)


JITFunction.run = _run
JITFunction.__call__ = _call_in_interpreter
install("sm_90").edit = _log_launch


class SimulatedH100:
    """vLLM imports this module to find the class."""
