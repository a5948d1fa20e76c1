"""`fp4-moe serve`: the `vllm serve` command line and environment for this machine."""

import os
import sys
from collections.abc import Mapping, Sequence

from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.serving import cpu

_LOOPBACK = "127.0.0.1"
# A server on a CPU is for trying things out, so by default it stays on this machine.
_LOCAL = {"VLLM_HOST_IP": _LOOPBACK, "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}


def serve_command(
    arguments: Sequence[str], environment: Mapping[str, str], has_gpu: bool
) -> tuple[list[str], dict[str, str]]:
    """`arguments` are the model and any flags of `vllm serve`; they win over the defaults here."""
    flags = {argument.partition("=")[0].replace("_", "-") for argument in arguments}
    if flags & {"-q", "--quantization"} and not any(argument.endswith("fp4_moe") for argument in arguments):
        raise InputError("fp4-moe serve always uses --quantization fp4_moe. For another method, run vllm serve.")
    defaults: dict[str, list[str]] = {"--quantization": ["fp4_moe"]}
    if not has_gpu:
        environment = _LOCAL | dict(environment) | cpu.ENVIRONMENT
        defaults |= {"--host": [_LOOPBACK], "--enforce-eager": [], "--max-model-len": ["auto"]}
    added = [word for flag, values in defaults.items() if flag not in flags for word in (flag, *values)]
    return [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *arguments, *added], dict(environment)


def serve(arguments: Sequence[str]) -> None:
    """Replace this process with the server."""
    import torch

    has_gpu = torch.cuda.is_available() and os.environ.get(cpu.SWITCH) != "1"
    command, environment = serve_command(arguments, os.environ, has_gpu)
    if not has_gpu:
        print("fp4-moe: no GPU is in use, so vLLM runs on the CPU. Expect a few tokens a second.", file=sys.stderr)
    os.execve(command[0], command, environment)
