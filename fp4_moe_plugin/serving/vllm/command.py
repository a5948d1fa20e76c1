"""`fp4-moe serve`: the `vllm serve` command line and environment for this machine."""

import argparse
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from fp4_moe_plugin.errors import InputError, LayoutError
from fp4_moe_plugin.serving.vllm import cpu

# With these, vLLM reads other files than config.json and the safetensors, or none.
_OTHER_FILES = ("--load", "--config", "--hf-", "--hf_")
_READ_BEFORE_START = 8 * 2**30  # bytes; the values of a larger model are checked only as it loads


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
        defaults |= {"--host": ["127.0.0.1"]}
    added = [word for flag, values in defaults.items() if flag not in flags for word in (flag, *values)]
    return [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *arguments, *added], dict(environment)


def _check_files(folder: str) -> None:
    """vLLM meets a broken model only after a long start, and buries the cause in its log."""
    from fp4_moe_plugin.checkpoint.config import declaration_of
    from fp4_moe_plugin.checkpoint.families import why_unservable
    from fp4_moe_plugin.checkpoint.files import Checkpoint

    if any(Path(folder).glob("consolidated*.safetensors")):  # Mistral's own format, which only vLLM reads
        return
    checkpoint = Checkpoint(folder)
    declaration = declaration_of(checkpoint.config, checkpoint.quantization)
    if reason := why_unservable(checkpoint.config):
        raise InputError(f"{reason}. Serve it without fp4_moe.")
    size = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    from fp4_moe_plugin.audit import Audit, refuse  # Transformers takes seconds to import
    from fp4_moe_plugin.loading.load import check_experts

    try:
        audit = Audit(checkpoint)
    except LayoutError:  # vLLM's code for the model may still hand the experts over one by one
        return
    problems = audit.shapes().problems + audit.surplus_layers() + audit.declarations().problems
    if size <= _READ_BEFORE_START:
        problems += audit.non_finite()
        for layer in audit.stored_layers:
            if not layer.is_draft and (layer.is_packed or not declaration.dialect):
                problems += check_experts(checkpoint, declaration, layer).problems()
    refuse(problems or audit.faults_of_experts())


def _check_options(arguments: Sequence[str]) -> None:
    from fp4_moe_plugin.loading.options import Options

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--additional-config", "--additional_config", type=json.loads)
    try:
        Options.from_additional_config(parser.parse_known_args(arguments)[0].additional_config)
    except argparse.ArgumentError:
        example = """'{"fp4_moe": {"activations": "fp8"}}'"""
        raise InputError(f"--additional-config needs a JSON object, as in {example}.") from None


def serve(arguments: Sequence[str]) -> None:
    """Replace this process with the server."""
    has_gpu = cpu.has_gpu()
    command, environment = serve_command(arguments, os.environ, has_gpu)
    _check_options(arguments)
    if arguments and Path(arguments[0]).is_dir() and not any(word.startswith(_OTHER_FILES) for word in arguments):
        _check_files(arguments[0])
    if not has_gpu:
        print("fp4-moe: no GPU is in use, so vLLM runs on the CPU.", file=sys.stderr)
    os.execve(command[0], command, environment)
