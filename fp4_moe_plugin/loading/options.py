"""The plugin's options, and what `auto` makes of them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import NamedTuple

from fp4_moe_kernels.formats.spec import get_format
from fp4_moe_kernels.target import Target
from fp4_moe_plugin.checkpoint.dialects.base import Scheme
from fp4_moe_plugin.choices import AUTO, OPTIONS, SCALE_RULES
from fp4_moe_plugin.errors import InputError

_CHOICES = {name: (AUTO, *values) for name, values in OPTIONS.items()}
_FORMATS_WITH_RULES = tuple(f"{name}:{rule}" for name, rules in SCALE_RULES.items() for rule in rules)
_MISPLACED_KEY = re.compile(r"fp4.?moe|activations", re.IGNORECASE)


@dataclass(frozen=True)
class Options:
    """What a user may choose, in any engine. docs/serving.md describes each."""

    activations: str = "auto"
    backend: str = "auto"
    gemm: str = "auto"
    dispatch: str = "auto"
    tiles: str = "auto"
    host_layers: int | str = "auto"

    def __post_init__(self) -> None:
        if self.host_layers != AUTO and (type(self.host_layers) is not int or self.host_layers < 0):
            raise InputError(
                f"The option host_layers takes a count of layers, such as 20, not {self.host_layers!r}. "
                "fp4-moe check MODEL --gpu-memory GIB says how many a GPU needs."
            )
        if not isinstance(self.tiles, str):
            raise InputError(f"The option tiles takes the path of a file, not {self.tiles!r}.")
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if name == "activations" and value in _FORMATS_WITH_RULES:
                continue
            if value not in choices:
                raise InputError(f"fp4_moe has no {name} {value!r}. Use one of: {', '.join(choices)}.")

    @property
    def num_host_layers(self) -> int:
        return self.host_layers if isinstance(self.host_layers, int) else 0

    @classmethod
    def from_additional_config(cls, config: object, flag: str = "--additional-config") -> "Options":
        """From the value of that flag, as in `{"fp4_moe": {"activations": "fp8"}}`."""
        if not isinstance(config, Mapping):
            return cls()
        names = [field.name for field in fields(cls)]
        given = config.get("fp4_moe", {})
        has_misplaced_key = any(key != "fp4_moe" and _MISPLACED_KEY.fullmatch(key) for key in config)
        if has_misplaced_key or not isinstance(given, Mapping):
            raise InputError(
                f"""Options go under "fp4_moe", as in {flag} '{{"fp4_moe": {{"activations": "nvfp4"}}}}'. """
                f"They are: {', '.join(names)}."
            )
        for name in given:
            if name not in names:
                raise InputError(f"fp4_moe has no option {name!r}. Its options are: {', '.join(names)}.")
        return cls(**given)


class Choice(NamedTuple):
    """A format for the activations, and why it was chosen, in words for the log."""

    activations: str
    reason: str


def choose_activations(asked: str, scheme: Scheme, target: Target) -> Choice:
    """`asked` is the option `activations`. `auto` never adds more error than the checkpoint declares."""
    declared = scheme.activations
    if asked != "auto":
        return Choice(asked, "as asked")
    if declared == "bf16":
        return Choice(declared, "the checkpoint is weight-only")
    if "fp4" in declared and target.is_gpu and not target.has_cores_for(declared):
        wider = "fp8" if target.is_hopper else "bf16"
        return Choice(wider, f"{declared} gains nothing without FP4 tensor cores for it")
    if declared == "fp8" and scheme.weights == "mxfp4" and target.has_cores_for("mxfp4"):
        return Choice("mxfp8", "the form of fp8 that FP4 tensor cores take")
    return Choice(declared, "as the checkpoint declares")


def needs_input_scales(activations: str) -> bool:
    """Whether this format, with or without a scale rule, quantizes by the checkpoint's static scales."""
    return get_format(activations).row_scale == "static"
