"""`fp4-moe serve --engine sglang`: the `sglang serve` command line and environment for this machine."""

import importlib.util
import json
import os
import sys
from collections.abc import Mapping, Sequence

from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.loading.options import Options
from fp4_moe_plugin.serving.arguments import on_loopback, reads_a_plain_folder, take_json, with_quantization_flag
from fp4_moe_plugin.serving.cpu import uses_gpu
from fp4_moe_plugin.serving.sglang import NAME, cpu
from fp4_moe_plugin.serving.sglang.options import FLAG, read_overrides

_FLAGS_FOR_OTHER_FILES = ("--load-format", "--config", "--json")


def serve_command(
    arguments: Sequence[str], environment: Mapping[str, str], has_gpu: bool
) -> tuple[list[str], dict[str, str]]:
    """The command and its environment. `arguments`, the model and any flags of `sglang serve`, win over defaults."""
    arguments = _with_options_as_overrides(with_quantization_flag(arguments, stock_command="sglang serve"))
    if not arguments[0].startswith("-"):
        arguments = ["--model-path", *arguments]
    command = [sys.executable, "-m", "fp4_moe_plugin.serving.sglang.launch", *arguments]
    if has_gpu:
        return command, dict(environment)
    return on_loopback(command), cpu.LOOPBACK | dict(environment) | cpu.ENVIRONMENT


def _with_options_as_overrides(arguments: Sequence[str]) -> list[str]:
    """`fp4-moe serve` takes its options in --additional-config for either engine."""
    additional, arguments = take_json(arguments, "--additional-config")
    overrides, arguments = take_json(arguments, FLAG)
    overrides = {} if overrides is None else overrides
    read_overrides(json.dumps(overrides))
    if additional is not None:
        Options.from_additional_config(additional)
        if not isinstance(additional, dict) or additional.keys() - {NAME}:
            raise InputError('With SGLang, --additional-config takes only the plugin\'s options, under "fp4_moe".')
        overrides[NAME] = overrides.get(NAME, {}) | additional.get(NAME, {})
        read_overrides(json.dumps(overrides))
    return [*arguments, FLAG, json.dumps(overrides)] if overrides else arguments


def serve(arguments: Sequence[str]) -> None:
    """Replace this process with the server."""
    if importlib.util.find_spec("sglang") is None:
        raise InputError(
            "SGLang is not installed here, and needs an environment of its own: see docs/sglang.md. "
            "In a checkout, scripts/demo.sh --engine sglang makes one; then run .venv-sglang/bin/fp4-moe."
        )
    has_gpu = uses_gpu()
    command, environment = serve_command(arguments, os.environ, has_gpu)
    if reads_a_plain_folder(arguments, _FLAGS_FOR_OTHER_FILES):
        from fp4_moe_plugin.loading.preflight import check_folder

        check_folder(arguments[0])
    if not has_gpu:
        print("fp4-moe: no GPU is in use, so SGLang runs on the CPU.", file=sys.stderr)
    os.execve(command[0], command, environment)
