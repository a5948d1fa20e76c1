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
    """The checks on one checkpoint. The experts' values and scales are left to the `Collector` that reads them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.stored_layers = find_layers(checkpoint)
        self._others = other_tensors(checkpoint, {layer.layout.name for layer in self.stored_layers})
        self._decoder = structure.Decoder(checkpoint, self.stored_layers, self._others)
        self._skeleton: Skeleton | None = None
        self._why_unknown = ""  # why there is no skeleton
        try:
            self._skeleton = Skeleton(checkpoint.config)
        except UnknownModel as error:
            self._why_unknown = str(error)
        self._modules = self._skeleton.experts_of(self.stored_layers) if self._skeleton else {}

    @cached_property
    def layers(self) -> list[StoredLayer]:
        """The MoE layers, with their conventions settled. A family whose experts fp4_moe cannot compute is refused."""
        return settle(self.checkpoint.config, self.stored_layers, self._skeleton)

    def skeleton(self) -> Skeleton:
        """The model's architecture in Transformers. It raises `UnknownModel` if Transformers cannot build it."""
        if self._skeleton is None:
            raise UnknownModel(self._why_unknown)
        return self._skeleton

    def shapes(self) -> Findings:
        """Each tensor that is missing, extra or misshapen, and wrong scales of a matrix that is not an expert's."""
        config = self.checkpoint.config
        findings = Findings()
        if self._skeleton:
            findings.extend(compare(self._skeleton, self.stored_layers, self._modules, self._others, self._decoder))
        else:
            findings.unchecked.append(
                f"that no tensor outside the experts is missing or misshapen: {self._why_unknown}"
            )
        if findings.problems or findings.unchecked:  # or else the architecture has shown that no layer is lost
            findings.problems = [*structure.lost_layers(self._decoder), *findings.problems]
        if findings.unchecked:
            findings.extend(structure.against_neighbours(self._decoder, config, self._others))
        if not encodings.unreadable_method(self.checkpoint.quantization):
            for name, parts in self._others.items():
                fault = values.fault_of_scales(name, parts)
                if fault and self._is_draft(name):
                    findings.doubts.append(fault)
                elif fault:
                    findings.problems.append(fault)
        return findings

    def faults_of_experts(self) -> list[str]:
        """Each matrix of the main model's experts that is missing or misshapen."""
        layers = [layer for layer in self.stored_layers if not layer.is_draft]
        return [fault for layer in layers for fault in structure.faults_of_experts(layer)]

    def surplus_layers(self) -> list[str]:
        return list(structure.surplus_layers(self._decoder, self.checkpoint.config))

    def declarations(self) -> Findings:
        """Each layer whose tensors are not what the quantization config says."""
        if not self.checkpoint.quantization:
            return Findings()
        try:
            return structure.against_declaration(
                self.checkpoint.quantization, self._decoder, self.stored_layers, self._others
            )
        except (AttributeError, TypeError) as error:
            raise CheckpointError(
                f"The quantization config is malformed ({error}). Restore the model's own."
            ) from error

    def non_finite(self) -> list[str]:
        """Each tensor outside the routed experts that holds NaN or infinity. It reads them all."""
        return list(values.non_finite(tensor for parts in self._others.values() for tensor in parts.values()))

    def require_sound(self) -> list[StoredLayer]:
        """Refuses a faulty model, or else returns its MoE layers. The config's ignore lists are not checked."""
        layers = self.layers  # a layout that is not supported must not be taken for damage
        problems = self.shapes().problems + self.surplus_layers() + self.faults_of_experts()
        refuse(problems or self.non_finite())
        return layers

    def _is_draft(self, name: str) -> bool:
        return "mtp" in name or self._decoder.is_beyond(name)


def source_layers(source: Checkpoint) -> list[StoredLayer]:
    """The layers of a model that is fit to convert."""
    if reason := why_unservable(source.config):
        raise LayoutError(f"{reason}, so the result could not be served. Use this model without fp4_moe.")
    return Audit(source).require_sound()


def refuse(problems: Iterable[str]) -> None:
    """Raises a `CheckpointError` that lists the problems, if there are any."""
    remedy = "Check that config.json belongs to these weights. If it does, download or export the model again."
    raise_problems(list(dict.fromkeys(problems)), remedy, subject="The checkpoint")
