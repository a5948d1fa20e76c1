"""Reading an engine's command line, for `fp4-moe serve`."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fp4_moe_plugin.errors import InputError


def flags_in(arguments: Sequence[str]) -> set[str]:
    """Each word without any `=value`, and with hyphens for underscores."""
    return {argument.partition("=")[0].replace("_", "-") for argument in arguments}


def with_quantization_flag(arguments: Sequence[str], stock_command: str) -> list[str]:
    flags = flags_in(arguments)
    if flags & {"-q", "--quantization"} and not any(argument.endswith("fp4_moe") for argument in arguments):
        raise InputError(f"fp4-moe serve always uses --quantization fp4_moe. For another method, run {stock_command}.")
    return [*arguments] if "--quantization" in flags else [*arguments, "--quantization", "fp4_moe"]


def on_loopback(arguments: Sequence[str]) -> list[str]:
    """A server with no GPU is for trying things out, so it stays on this machine unless a host is named."""
    return [*arguments] if "--host" in flags_in(arguments) else [*arguments, "--host", "127.0.0.1"]


def take_json(arguments: Sequence[str], flag: str) -> tuple[Any, list[str]]:
    """The value of a flag that takes JSON, or None if it is absent; and the other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument(flag, "--" + flag[2:].replace("-", "_"), dest="value", type=json.loads)
    try:
        known, others = parser.parse_known_args(arguments)
    except argparse.ArgumentError:
        example = """'{"fp4_moe": {"activations": "fp8"}}'"""
        raise InputError(f"{flag} needs a JSON object, as in {example}.") from None
    return known.value, others


def reads_a_plain_folder(arguments: Sequence[str], flags_for_other_files: tuple[str, ...]) -> bool:
    """Whether the model is a folder, of which the engine will read config.json and the usual safetensors.

    flags_for_other_files: how those flags begin with which the engine reads other files, or none.
    """
    if not arguments or any(argument.startswith(flags_for_other_files) for argument in arguments):
        return False
    folder = Path(arguments[0])
    return folder.is_dir() and not any(folder.glob("consolidated*.safetensors"))  # Mistral's own format
