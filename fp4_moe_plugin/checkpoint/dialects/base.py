"""A dialect is one program's way to write an FP4 checkpoint: its quantization config and its tensor names."""

import enum
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

Json = dict[str, Any]

IGNORE_LISTS = ("ignore", "exclude_modules", "exclude", "modules_to_not_convert", "ignored_layers")


class LayerKey(NamedTuple):
    """Identifies a layer under any naming. Keys sort in the model's order, with a draft model's layers last."""

    is_draft: bool
    number: int


class Role(enum.Enum):
    """What a tensor is to its matrix."""

    CODES = "codes"
    SCALES = "block scales"
    GLOBAL = "global scale"
    INPUT = "input scale"
    BIAS = "bias"
    UNUSED = "unused"


@dataclass(frozen=True)
class Meaning:
    """What a suffix of a tensor's name stands for.

    divides: for a global or input scale, whether decoding divides by it. If not, decoding multiplies by it.
    """

    role: Role
    divides: bool = False


@dataclass(frozen=True)
class Scheme:
    """The formats that a config declares for a layer's experts."""

    weights: str
    activations: str


# By layer. The key None stands for every layer that has no entry of its own.
Schemes = dict[LayerKey | None, Scheme]


class Dialect(ABC):
    """name: as the user sees it. suffixes: the last part of each tensor's name, such as `weight_scale`."""

    name: ClassVar[str]
    suffixes: ClassVar[Mapping[str, Meaning]]

    @abstractmethod
    def read(self, quantization: Json, model: Json) -> Schemes:
        """The FP4 schemes in a quantization config, or none if it is another dialect's.

        model: the config of the text model.
        """


def method_of(quantization: Json) -> str:
    """The config's `quant_method`, in lower case."""
    return str(quantization.get("quant_method")).lower()


def layer_key(name: str) -> LayerKey | None:
    """The key of the layer that a tensor or module lies in. vLLM renames modules, but keeps each layer's number."""
    match = re.search(r"(?:^|\.)(?:layers|blocks?|h)\.(\d+)(?:\.|$)", name)
    return LayerKey(is_draft="mtp" in name, number=int(match[1])) if match else None


def is_routed_expert(name: str) -> bool:
    return re.search(r"(?<!shared_)experts", name) is not None


def float_format(bits: object, group_size: object) -> str | None:
    """The name of our nearest format to floats of `bits` bits, with one scale for each `group_size` values."""
    if bits == 8:
        return "mxfp8" if group_size == 32 else "fp8"
    if bits == 4 and isinstance(group_size, int):
        return {16: "nvfp4", 32: "mxfp4"}.get(group_size)
    return None
