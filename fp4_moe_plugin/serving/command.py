"""`fp4-moe serve`: the `vllm serve` command line and environment for this machine."""

import os
import sys
from collections.abc import Mapping, Sequence

from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.serving import cpu


def serve_command(
    arguments: Sequence[str], environment: Mapping[str, str], has_gpu: bool
) -> tuple[list[str], dict[str, str]]:
    """`arguments` are the model and any flags of `vllm serve`; they win over the defaults here."""
    flags = {argument.partition("=")[0].replace("_", "-") for argument in arguments}
    if flags & {"-q", "--quantization"} and not any(argument.endswith("fp4_moe") for argument in arguments):
        raise InputError("fp4-moe serve always uses --quantization fp4_moe. For another method, run vllm serve.")
    defaults: dict[str, list[str]] = {"--quantization": ["fp4_moe"]}
    if not has_gpu:  # such a server is for trying things out, so by default it stays on this machine
        environment = cpu.LOOPBACK | dict(environment) | cpu.ENVIRONMENT
        defaults |= {"--host": ["127.0.0.1"], "--enforce-eager": [], "--max-model-len": ["auto"]}
    added = [word for flag, values in defaults.items() if flag not in flags for word in (flag, *values)]
    return [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *arguments, *added], dict(environment)


def serve(arguments: Sequence[str]) -> None:
    """Replace this process with the server."""
    has_gpu = cpu.has_gpu()
    command, environment = serve_command(arguments, os.environ, has_gpu)
    if not has_gpu:
        print("fp4-moe: no GPU is in use, so vLLM runs on the CPU. Expect a few tokens a second.", file=sys.stderr)
    os.execve(command[0], command, environment)
