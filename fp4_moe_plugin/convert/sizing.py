"""`convert --size` for one model: what each choice would take in the result's files, and making the choice."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Mapping

from fp4_moe_plugin.checkpoint.config import text_config
from fp4_moe_plugin.checkpoint.dense import DenseExperts, other_tensors
from fp4_moe_plugin.checkpoint.dialects.base import layer_key
from fp4_moe_plugin.checkpoint.encodings import Parts
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.checkpoint.names import parse
from fp4_moe_plugin.convert.allocation import Allocation, Budget, Costs, allocate, linear_groups
from fp4_moe_plugin.convert.passthrough import outlines_of
from fp4_moe_plugin.convert.plan import FilePlan, bytes_in_a_file
from fp4_moe_plugin.convert.rounded import layer_outline
from fp4_moe_plugin.convert.settings import Settings
from fp4_moe_plugin.convert.survey import Survey
from fp4_moe_plugin.errors import CheckpointError, InputError

_FILE_BYTES = 64  # no less than a file takes without its tensors


class Sizer:
    def __init__(
        self, source: Checkpoint, settings: Settings, experts: Mapping[str, DenseExperts], all_fp4: FilePlan
    ) -> None:
        """Refuses a size that cannot be reached. experts: the layers to choose for. all_fp4: the usual plan."""
        assert settings.size is not None
        keys = [layer_key(name) for name in experts]
        if None in keys or len(set(keys)) < len(keys):
            raise InputError("This model's layers cannot be told apart by their numbers. Leave out --size.")
        self._settings = settings
        # Neither a vision tower nor a draft model, whose error text would not show.
        stem = re.split(r"\.\d+\.", next(iter(experts)))[0]
        numbers = range(text_config(source.config).get("num_hidden_layers") or 0)
        self._groups = linear_groups(all_fp4.others, tuple(f"{stem}.{number}." for number in numbers))
        self._linears = {name: all_fp4.others[name] for names in self._groups.values() for name in names}

        as_stored: dict[str, dict[str, Parts]] = defaultdict(dict)  # each layer's tensors
        for name, parts in other_tensors(source, layers=set()).items():
            if parsed := parse(name):
                as_stored[parsed.layer][name] = parts
        costs: Costs = {}
        for name, layer in experts.items():
            costs[name] = {"fp4": bytes_in_a_file(layer_outline(layer, settings, "fp4"))}
            if not layer.bias_types:  # vLLM's FP8 experts have none
                costs[name]["fp8"] = bytes_in_a_file(layer_outline(layer, settings, "fp8"))
            with contextlib.suppress(CheckpointError):  # a quantized stack cannot be carried over
                costs[name]["16-bit"] = _bytes_of(as_stored[name], as_fp8=False)
        for name, matrices in self._groups.items():
            tensors = {matrix: self._linears[matrix] for matrix in matrices}
            costs[name] = {"fp8": _bytes_of(tensors, as_fp8=True), "16-bit": _bytes_of(tensors, as_fp8=False)}

        in_the_plan = sum(options["16-bit" if name in self._groups else "fp4"] for name, options in costs.items())
        planned = sum(_FILE_BYTES + bytes_in_a_file(outline) for outline in all_fp4.indexed.values())
        self._budget = Budget(fixed=planned - in_the_plan, costs=costs, most=settings.size)
        self._budget.require_reachable()

    def allocate(self, survey: Survey) -> Allocation:
        from fp4_moe_plugin.convert.sensitivity import SensitivityMeter  # Transformers takes seconds to import

        meter = SensitivityMeter(self._settings, self._budget.costs, self._groups)
        survey.take(self._linears, meter)
        return allocate(self._budget, meter.errors, self._groups)


def _bytes_of(tensors: Mapping[str, Parts], as_fp8: bool) -> int:
    return sum(bytes_in_a_file(outlines_of(name, parts, as_fp8)) for name, parts in tensors.items())
