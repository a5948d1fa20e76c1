"""`convert --size`: choosing each layer's format, for the least error within a number of bytes."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from pydantic import ByteSize, TypeAdapter, ValidationError
from rich.filesize import decimal

from fp4_moe_plugin.checkpoint.dense import is_plain
from fp4_moe_plugin.checkpoint.encodings import Parts, matrix_shape
from fp4_moe_plugin.checkpoint.names import FUSED_LINEARS
from fp4_moe_plugin.checkpoint.structure import is_attention_or_mlp
from fp4_moe_plugin.errors import InputError

Precision = Literal["fp4", "fp8", "16-bit"]
# By the name of a layer of experts or of a group of linear layers, a figure for each precision that it may have.
Costs = dict[str, dict[Precision, int]]
Errors = dict[str, dict[Precision, float]]

_STEPS = 2**16  # that the spare bytes are counted in
_FP8_MULTIPLE = 64  # vLLM's weight-only FP8 kernel needs both sides of a matrix to be multiples of this


@dataclass(frozen=True)
class Allocation:
    """experts: by layer, its precision. fp8_linears: the names of the other matrices that become FP8."""

    experts: dict[str, Precision]
    fp8_linears: list[str]

    def layers_in(self, precision: Precision) -> list[str]:
        return [name for name, own in self.experts.items() if own == precision]


class Budget(NamedTuple):
    """The bytes of the result's weight files: those of all that is not chosen, those of each choice, and the limit."""

    fixed: int
    costs: Costs
    most: int

    @property
    def least(self) -> int:
        return self.fixed + sum(min(options.values()) for options in self.costs.values())

    def require_reachable(self) -> None:
        if self.most < self.least:
            digits = len(str(self.least)) - 4
            rounded_up = math.ceil(self.least / 10**digits) * 10**digits
            raise InputError(
                f"The smallest that this model can be is {self.least:,} bytes, and --size is {self.most:,}. "
                f"Give --size {decimal(rounded_up, precision=3, separator='')} or more."
            )


def parse_size(text: str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except (ValidationError, OverflowError):
        raise InputError(f"--size takes a size such as 900MB, 1.1GB or 20GiB, not {text!r}.") from None


def linear_groups(tensors: Mapping[str, Parts], layers: tuple[str, ...]) -> dict[str, list[str]]:
    """The matrices that may become FP8, by the module that engines fuse them into. A group shares one format.

    tensors: as `other_tensors` gives them. layers: how the names in each of the decoder's layers begin.
    """
    # Linear attention, which has a convolution, may name its matrices alike. Engines fuse those in other ways.
    convolving = {re.split(r"\.\w*conv1d", name)[0] for name in tensors if "conv1d" in name}
    groups = defaultdict(list)
    for name, parts in tensors.items():
        parent, _, last = name.removesuffix(".weight").rpartition(".")
        is_known = last in FUSED_LINEARS and is_attention_or_mlp(parent) and parent not in convolving
        if name.endswith(".weight") and is_known and name.startswith(layers):
            shape = next(iter(parts.values())).shape if is_plain(parts) else matrix_shape(parts)
            if shape and len(shape) == 2 and not any(side % _FP8_MULTIPLE for side in shape):
                groups[f"{parent}.{FUSED_LINEARS[last]}"].append(name)
    members = list(FUSED_LINEARS.values())
    return {fused: names for fused, names in groups.items() if len(names) == members.count(fused.rpartition(".")[2])}


def allocate(budget: Budget, errors: Errors, groups: Mapping[str, list[str]]) -> Allocation:
    """One layer at least stays FP4, or the plugin would have nothing to serve."""
    chosen = _least_error(budget, errors)
    if "fp4" not in chosen.values():
        mildest = min((name for name in chosen if name not in groups), key=lambda name: errors[name]["fp4"])
        only_fp4: Costs = {mildest: {"fp4": budget.costs[mildest]["fp4"]}}
        chosen = _least_error(budget._replace(costs=budget.costs | only_fp4), errors)
    return Allocation(
        experts={name: precision for name, precision in chosen.items() if name not in groups},
        fp8_linears=[matrix for name, matrices in groups.items() if chosen[name] == "fp8" for matrix in matrices],
    )


def _least_error(budget: Budget, errors: Errors) -> dict[str, Precision]:
    """A knapsack with one choice from each of its items. Costs are rounded up to whole steps, so the result fits."""
    spare = budget.most - budget.least
    step = max(1, math.ceil(spare / _STEPS))
    least = np.zeros(spare // step + 1)  # by steps allowed, the least error of the items so far
    steps_of: dict[str, Sequence[int]] = {}
    best_of: dict[str, np.ndarray] = {}  # by steps allowed, the item's best option
    for name, options in budget.costs.items():
        steps_of[name] = [math.ceil((cost - min(options.values())) / step) for cost in options.values()]
        totals = np.full((len(options), len(least)), np.inf)
        for row, precision, steps in zip(totals, options, steps_of[name], strict=True):
            row[steps:] = least[: max(0, len(least) - steps)] + errors[name][precision]
        best_of[name] = totals.argmin(0).astype(np.uint8)
        least = totals.min(0)
    chosen = {}
    allowed = len(least) - 1
    for name in reversed(budget.costs):
        option = best_of[name][allowed]
        chosen[name] = list(budget.costs[name])[option]
        allowed -= steps_of[name][option]
    return dict(reversed(chosen.items()))
