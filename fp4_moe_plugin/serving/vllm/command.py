"""`fp4-moe serve`: the `vllm serve` command line and environment for this machine."""

import os
import sys
from collections.abc import Mapping, Sequence

from fp4_moe_plugin.serving.arguments import on_loopback, reads_a_plain_folder, take_json, with_quantization_flag
from fp4_moe_plugin.serving.cpu import uses_gpu
from fp4_moe_plugin.serving.vllm import cpu

_FLAGS_FOR_OTHER_FILES = ("--load", "--config", "--hf-", "--hf_")


def serve_command(
    arguments: Sequence[str], environment: Mapping[str, str], has_gpu: bool
) -> tuple[list[str], dict[str, str]]:
    """The command and its environment. `arguments`, the model and any flags of `vllm serve`, win over defaults."""
    arguments = with_quantization_flag(arguments, stock_command="vllm serve")
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *arguments]
    if has_gpu:
        return command, dict(environment)
    return on_loopback(command), cpu.LOOPBACK | dict(environment) | cpu.ENVIRONMENT


def serve(arguments: Sequence[str]) -> None:
    """Replace this process with the server."""
    from fp4_moe_plugin.loading.options import Options

    has_gpu = uses_gpu()
    command, environment = serve_command(arguments, os.environ, has_gpu)
    additional_config, _others = take_json(arguments, "--additional-config")
    Options.from_additional_config(additional_config)
    if reads_a_plain_folder(arguments, _FLAGS_FOR_OTHER_FILES):
        from fp4_moe_plugin.loading.preflight import check_folder

        check_folder(arguments[0])
    if not has_gpu:
        print("fp4-moe: no GPU is in use, so vLLM runs on the CPU.", file=sys.stderr)
    os.execve(command[0], command, environment)
