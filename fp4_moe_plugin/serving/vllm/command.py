"""`fp4-moe serve`: the `vllm serve` command line and environment for this machine."""

import argparse
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.serving.vllm import cpu

# With flags that begin so, vLLM reads other files than config.json and the safetensors, or none.
_FLAGS_FOR_OTHER_FILES = ("--load", "--config", "--hf-", "--hf_")


def serve_command(
    arguments: Sequence[str], environment: Mapping[str, str], has_gpu: bool
) -> tuple[list[str], dict[str, str]]:
    """The command and its environment. `arguments`, the model and any flags of `vllm serve`, win over defaults."""
    flags = {argument.partition("=")[0].replace("_", "-") for argument in arguments}
    if flags & {"-q", "--quantization"} and not any(argument.endswith("fp4_moe") for argument in arguments):
        raise InputError("fp4-moe serve always uses --quantization fp4_moe. For another method, run vllm serve.")
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *arguments]
    if "--quantization" not in flags:
        command += ["--quantization", "fp4_moe"]
    if has_gpu:
        return command, dict(environment)
    if "--host" not in flags:  # a server with no GPU is for trying things out, so it stays on this machine
        command += ["--host", "127.0.0.1"]
    return command, cpu.LOOPBACK | dict(environment) | cpu.ENVIRONMENT


def _reads_a_plain_folder(arguments: Sequence[str]) -> bool:
    """Whether the model is a folder, of which vLLM will read config.json and the usual safetensors."""
    if not arguments or any(argument.startswith(_FLAGS_FOR_OTHER_FILES) for argument in arguments):
        return False
    folder = Path(arguments[0])
    return folder.is_dir() and not any(folder.glob("consolidated*.safetensors"))  # Mistral's own format


def _check_options(arguments: Sequence[str]) -> None:
    from fp4_moe_plugin.loading.options import Options

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--additional-config", "--additional_config", type=json.loads)
    try:
        known, _others = parser.parse_known_args(arguments)
    except argparse.ArgumentError:
        example = """'{"fp4_moe": {"activations": "fp8"}}'"""
        raise InputError(f"--additional-config needs a JSON object, as in {example}.") from None
    Options.from_additional_config(known.additional_config)


def serve(arguments: Sequence[str]) -> None:
    """Replace this process with the server."""
    has_gpu = cpu.has_gpu()
    command, environment = serve_command(arguments, os.environ, has_gpu)
    _check_options(arguments)
    if _reads_a_plain_folder(arguments):
        from fp4_moe_plugin.loading.preflight import check_folder

        check_folder(arguments[0])
    if not has_gpu:
        print("fp4-moe: no GPU is in use, so vLLM runs on the CPU.", file=sys.stderr)
    os.execve(command[0], command, environment)
