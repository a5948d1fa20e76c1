"""Holding a whole checkpoint against what its architecture expects.

`check`, `convert`, `eval` and the server's start-up all ask an `Audit`, so they find the same faults.
"""

from collections.abc import Iterable
from functools import cached_property

from fp4_moe_plugin.checkpoint import encodings, structure, values
from fp4_moe_plugin.checkpoint.dense import other_tensors
from fp4_moe_plugin.checkpoint.families import why_unservable
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.checkpoint.findings import Findings
from fp4_moe_plugin.checkpoint.layers import StoredLayer, find_layers
from fp4_moe_plugin.conventions import settle
from fp4_moe_plugin.errors import CheckpointError, LayoutError, raise_problems
from fp4_moe_plugin.modeling.compare import compare
from fp4_moe_plugin.modeling.skeleton import Skeleton, UnknownModel


class Audit:
    """It leaves the experts' values and scales to the `Collector` that reads them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.stored_layers = find_layers(checkpoint)
        self._others = other_tensors(checkpoint, {layer.layout.name for layer in self.stored_layers})
        self._stack = structure.Stack(checkpoint, self.stored_layers, self._others)
        self._skeleton: Skeleton | None = None
        self._why_unknown = ""
        try:
            self._skeleton = Skeleton(checkpoint.config)
        except UnknownModel as error:
            self._why_unknown = str(error)
        self._modules = self._skeleton.experts_of(self.stored_layers) if self._skeleton else {}

    @cached_property
    def layers(self) -> list[StoredLayer]:
        """With their conventions settled. A family whose experts fp4_moe cannot compute is refused."""
        return settle(self.checkpoint.config, self.stored_layers, self._skeleton)

    def shapes(self) -> Findings:
        """Each tensor that is missing, extra or misshapen, and wrong scales of a matrix that is not an expert's."""
        config = self.checkpoint.config
        findings = Findings()
        if self._skeleton:
            findings.extend(compare(self._skeleton, self.stored_layers, self._modules, self._others, self._stack))
        else:
            findings.unchecked.append(
                f"that no tensor outside the experts is missing or misshapen: {self._why_unknown}"
            )
        if findings.problems or findings.unchecked:  # or else the architecture has shown that no layer is lost
            findings.problems[:0] = structure.lost_layers(self._stack)
        if findings.unchecked:
            findings.extend(structure.against_neighbours(self._stack, config, self._others))
        if not encodings.unreadable_method(self.checkpoint.quantization):
            for name, parts in self._others.items():
                if fault := values.fault_of_scales(name, parts):
                    (findings.doubts if self._is_draft(name) else findings.problems).append(fault)
        return findings

    def faults_of_experts(self) -> list[str]:
        """Each matrix of the main model's experts that is missing or misshapen."""
        layers = [layer for layer in self.stored_layers if not layer.is_draft]
        return [fault for layer in layers for fault in structure.faults_of_experts(layer)]

    def surplus_layers(self) -> list[str]:
        return list(structure.surplus_layers(self._stack, self.checkpoint.config))

    def declarations(self) -> Findings:
        """Each layer whose tensors are not what the quantization config says."""
        if not self.checkpoint.quantization:
            return Findings()
        try:
            return structure.against_declaration(
                self.checkpoint.quantization, self._stack, self.stored_layers, self._others
            )
        except (AttributeError, TypeError) as error:
            raise CheckpointError(
                f"The quantization config is malformed ({error}). Restore the model's own."
            ) from error

    def non_finite(self) -> list[str]:
        """It reads every tensor but the routed experts'."""
        return list(values.non_finite(tensor for parts in self._others.values() for tensor in parts.values()))

    def require_sound(self) -> list[StoredLayer]:
        """The layers, for a tool that reads the model by its tensors and not by its quantization config."""
        layers = self.layers  # a layout that is not supported must not be taken for damage
        problems = self.shapes().problems + self.surplus_layers() + self.faults_of_experts()
        refuse(problems or self.non_finite())
        return layers

    def _is_draft(self, name: str) -> bool:
        return "mtp" in name or self._stack.is_beyond(name)


def source_layers(source: Checkpoint) -> list[StoredLayer]:
    """The layers of a model that is fit to convert."""
    if reason := why_unservable(source.config):
        raise LayoutError(f"{reason}, so the result could not be served. Use this model without fp4_moe.")
    return Audit(source).require_sound()


def refuse(problems: Iterable[str]) -> None:
    remedy = "Check that config.json belongs to these weights. If it does, download or export the model again."
    raise_problems(list(dict.fromkeys(problems)), remedy, "The checkpoint")
