"""What a producer of checkpoints must be described by."""

import enum
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]
LayerKey = tuple[bool, int]  # (belongs to a draft model, index)

IGNORE_LISTS = ("ignore", "exclude_modules", "exclude", "modules_to_not_convert", "ignored_layers")


class Role(enum.Enum):
    CODES = "codes"
    SCALES = "block scales"
    GLOBAL = "global scale"
    INPUT = "input scale"
    BIAS = "bias"
    UNUSED = "unused"


@dataclass(frozen=True)
class Meaning:
    """Of a tensor's suffix. A scalar that `divides` is an encode multiplier; the others decode."""

    role: Role
    divides: bool = False


@dataclass(frozen=True)
class Scheme:
    """The formats that a config declares for a layer's experts."""

    weights: str
    activations: str


# By layer. The key None stands for every layer that has no entry of its own.
Schemes = dict[LayerKey | None, Scheme]


@dataclass(frozen=True)
class Dialect:
    """`read` takes (quantization config, model config); it finds no schemes unless both are its own."""

    name: str
    suffixes: Mapping[str, Meaning]
    read: Callable[[Json, Json], Schemes]


def layer_key(name: str) -> LayerKey | None:
    """vLLM renames a model's modules, but keeps the index of each layer."""
    match = re.search(r"(?:^|\.)(?:layers|blocks?|h)\.(\d+)(?:\.|$)", name)
    return ("mtp" in name, int(match[1])) if match else None


def is_routed_expert(name: str) -> bool:
    return re.search(r"(?<!shared_)experts", name) is not None


def float_format(bits: object, group_size: object) -> str | None:
    """The nearest of our formats to floats of this width with this many to a scale."""
    if bits == 8:
        return "mxfp8" if group_size == 32 else "fp8"
    return {16: "nvfp4", 32: "mxfp4"}.get(group_size) if bits == 4 and isinstance(group_size, int) else None
