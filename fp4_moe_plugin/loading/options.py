"""The plugin's options, and what `auto` makes of them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields

from fp4_moe_kernels.target import Target
from fp4_moe_plugin.checkpoint.dialects.base import Scheme
from fp4_moe_plugin.choices import AUTO, OPTIONS, SCALE_RULES
from fp4_moe_plugin.errors import InputError

_CHOICES = {name: (AUTO, *values) for name, values in OPTIONS.items()}
_WITH_RULES = tuple(f"{name}:{rule}" for name, rules in SCALE_RULES.items() for rule in rules)


@dataclass(frozen=True)
class Options:
    activations: str = "auto"
    backend: str = "auto"
    gemm: str = "auto"
    dispatch: str = "auto"

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value not in _CHOICES[name] and not (name == "activations" and value in _WITH_RULES):
                raise InputError(f"fp4_moe has no {name} {value!r}. Use one of: {', '.join(_CHOICES[name])}.")

    @classmethod
    def from_additional_config(cls, config: object) -> "Options":
        """From the value of vLLM's `--additional-config`."""
        config = config if isinstance(config, Mapping) else {}
        names, given = [field.name for field in fields(cls)], config.get("fp4_moe", {})
        misplaced = [key for key in config if key != "fp4_moe" and re.fullmatch(r"(?i)fp4.?moe|activations", key)]
        if misplaced or not isinstance(given, Mapping):
            raise InputError(
                """Options go under "fp4_moe", as in --additional-config '{"fp4_moe": {"activations": "nvfp4"}}'. """
                f"They are: {', '.join(names)}."
            )
        if unknown := [name for name in given if name not in names]:
            raise InputError(f"fp4_moe has no option {unknown[0]!r}. Its options are: {', '.join(names)}.")
        return cls(**given)


def choose_activations(asked: str, scheme: Scheme, target: Target) -> tuple[str, str]:
    """The format and the reason for it. `auto` never adds more error than the checkpoint declares."""
    declared = scheme.activations
    if asked != "auto":
        return asked, "as asked"
    if declared == "bf16":
        return declared, "the checkpoint is weight-only"
    if "fp4" in declared and target.is_gpu and not target.has_fp4_cores:
        return "fp8" if target.is_hopper else "bf16", f"{declared} gains nothing without FP4 tensor cores"
    if declared == "fp8" and scheme.weights == "mxfp4" and target.has_fp4_cores:
        return "mxfp8", "the form of fp8 that FP4 tensor cores take"
    return declared, "as the checkpoint declares"
