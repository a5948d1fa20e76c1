"""`fp4-moe serve`: the `vllm serve` command line and environment for this machine."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.serving import cpu

# With these, vLLM reads other files than config.json and the safetensors, or none.
_OTHER_FILES = ("--load", "--config", "--hf-", "--hf_")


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


def _check_files(folder: str) -> None:
    """vLLM meets a broken file only after a long start, and answers with a traceback."""
    from fp4_moe_plugin.checkpoint.config import declaration_of
    from fp4_moe_plugin.checkpoint.files import Checkpoint

    if not (Path(folder) / "params.json").exists():  # Mistral's own format, which only vLLM reads
        checkpoint = Checkpoint(folder)
        declaration_of(checkpoint.config, checkpoint.quantization)
        checkpoint.tensors  # noqa: B018


def serve(arguments: Sequence[str]) -> None:
    """Replace this process with the server."""
    if arguments and Path(arguments[0]).is_dir() and not any(word.startswith(_OTHER_FILES) for word in arguments):
        _check_files(arguments[0])
    has_gpu = cpu.has_gpu()
    command, environment = serve_command(arguments, os.environ, has_gpu)
    if not has_gpu:
        print("fp4-moe: no GPU is in use, so vLLM runs on the CPU.", file=sys.stderr)
    os.execve(command[0], command, environment)
