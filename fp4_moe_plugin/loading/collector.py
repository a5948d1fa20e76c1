"""Gathering one layer's tensors, in any order and dialect, into `ExpertWeights`.

vLLM's loader, `load_experts` and `fp4-moe check` all feed a `Collector`, so they find the same faults.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp4_moe_kernels import ExpertWeights, Projection
from fp4_moe_kernels.formats.spec import round_up
from fp4_moe_plugin.checkpoint import validate
from fp4_moe_plugin.checkpoint.config import SUFFIXES, Declaration
from fp4_moe_plugin.checkpoint.dialects.base import Role
from fp4_moe_plugin.checkpoint.names import ExpertName, Stacking, split_projections
from fp4_moe_plugin.errors import raise_problems

_TOO_MANY_DEAD = 4  # a rank with fewer experts than this may hold only dead ones

# 16-bit matrices that share a global scale, to the tensors of a checkpoint, by suffix.
Quantizer = Callable[[Sequence[Tensor]], list[dict[str, Tensor]]]


@dataclass(frozen=True)
class LayerLayout:
    """A whole layer, as the checkpoint should hold it. `spelling` names gate, up and down."""

    name: str
    num_experts: int
    hidden: int
    intermediate: int
    gated: bool = True
    spelling: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    biased: bool = False  # whether biases are required; any that come are used

    @property
    def projections(self) -> tuple[str, ...]:
        return ("gate", "up", "down")[not self.gated :]

    def sizes(self, projection: str) -> tuple[int, int]:
        """Outputs and inputs."""
        return (self.hidden, self.intermediate) if projection == "down" else (self.intermediate, self.hidden)

    def label(self, projection: str, expert: int, suffix: str) -> str:
        stored = self.spelling[("gate", "up", "down").index(projection)]
        return f"{self.name}.{expert % self.num_experts}.{stored}.{suffix}"


@dataclass(frozen=True)
class Share:
    """This rank's part of a layer. `slots` gives each expert's place here, or -1.

    It may run on past the layer's experts, for a load balancer's spare copies. Those repeat the first ones.
    """

    slots: Sequence[int]
    tp_rank: int = 0
    tp_size: int = 1

    def width(self, intermediate: int) -> int:
        """Ranks split on whole blocks of either format, so the last ones may be short or empty."""
        return round_up(-(intermediate // -self.tp_size), 32 if intermediate % 32 == 0 else 16)


class Collector:
    """With `device` "meta" it only checks. With a `quantizer` it takes unquantized weights."""

    def __init__(
        self,
        layout: LayerLayout,
        declaration: Declaration,
        device: torch.device,
        share: Share | None = None,
        quantizer: Quantizer | None = None,
    ) -> None:
        self.layout, self.device, self.quantizer = layout, device, quantizer
        self.share = share or Share(range(layout.num_experts))
        self.declared = declaration.scheme(layout.name).weights
        self.format: str | None = None  # as the first sound block scales show it
        self._suffixes = {m.role: s for s, m in declaration.dialect.suffixes.items()} if declaration.dialect else {}
        self._stacks: dict[tuple[str, Role], Tensor] = {}
        self._scalars: dict[tuple[str, Role, int], float] = {}
        self._largest_scales: dict[tuple[str, int], float] = {}
        self._seen: set[tuple[str, Role, int]] = set()
        self._waiting: dict[int, dict[str, Tensor]] = {}
        self._faults: dict[str, str] = {}
        self._input_faults: dict[str, str] = {}
        self._unquantized = False
        self._foreign = False  # whether a tensor came that no dialect has, such as an AWQ scale
        self.all_zero: list[str] = []  # block scales

    def __len__(self) -> int:
        """How many tensors have come."""
        return len(self._seen) + len(self._faults)

    def add_stored(self, label: str, name: ExpertName, tensor: Tensor, stacking: Stacking) -> None:
        """A tensor as a checkpoint holds it: of one expert or all, of one projection or two."""
        count = self.layout.num_experts
        if name.expert is not None and name.expert >= count:
            self._faults[label] = f"has no place in a layer of {count} experts"
        if name.expert is None and tensor.numel() == 1:
            tensor = tensor.reshape(1).expand(count)
        if name.expert is None and tensor.shape[:1] != (count,):
            self._faults[label] = f"is {validate.describe(tensor)}, but the layer has {count} experts"
            tensor = tensor[:count] if tensor.ndim else tensor[None]
        for expert, share in enumerate(tensor) if name.expert is None else [(name.expert, tensor)]:
            for projection, part in split_projections(name, share, stacking):
                part_label = label if part.shape == tensor.shape else f"{label} (each {projection} part)"
                for copy in range(expert, len(self.share.slots), count):
                    self.add(projection, copy, name.suffix, part, part_label)

    def add(self, projection: str, expert: int, suffix: str, tensor: Tensor, label: str | None = None) -> bool:
        """One projection of one expert, not yet split for tensor parallelism. False if it is another rank's."""
        label = label or self.layout.label(projection, expert, suffix)
        if suffix not in SUFFIXES or expert >= len(self.share.slots) or projection not in self.layout.projections:
            self._faults[label] = f"has no place in a layer of {self.layout.num_experts} FP4 experts"
            self._foreign |= suffix not in SUFFIXES
            return True
        meaning = SUFFIXES[suffix]
        role, local = meaning.role, self.share.slots[expert] >= 0
        if role is Role.UNUSED or not (local or role is Role.INPUT):  # all ranks must agree on input scales
            return local
        if role is Role.INPUT:  # a loader may send it only to the copy of an expert that is here
            expert %= self.layout.num_experts
        if role is Role.CODES and self.quantizer and tensor.dtype in validate.WIDE_FLOATS:
            if not (fault := validate.check_unquantized(tensor, *self.layout.sizes(projection))):
                self._quantize(self.quantizer, projection, expert, tensor)
                self._seen.add((projection, role, expert))
                return True
        else:
            fault = self._check(projection, role, tensor)
        self._seen.add((projection, role, expert))
        if not self.quantizer:
            self._suffixes[role] = suffix
        if fault:
            (self._input_faults if role is Role.INPUT else self._faults)[label] = fault
        elif role in (Role.GLOBAL, Role.INPUT):  # globals are kept to decode, and input scales to encode
            inverted = meaning.divides == (role is Role.GLOBAL)
            self._scalars[projection, role, expert] = 1 / tensor.item() if inverted else tensor.item()
        elif self.device.type != "meta":
            self._store(projection, role, self.share.slots[expert], tensor)
        if role is Role.SCALES and not fault and not self.quantizer:
            self._largest_scales[projection, expert] = validate.largest_scale(tensor, self.format or self.declared)
            if not self._largest_scales[projection, expert]:
                self.all_zero.append(label)
        return local

    def _quantize(self, quantizer: Quantizer, projection: str, expert: int, matrix: Tensor) -> None:
        """Gate and up wait for each other, to get the very bytes that the converter would write."""
        if self.device.type == "meta":
            return
        group = {projection: matrix}
        if self.layout.gated and projection != "down":
            group |= self._waiting.pop(expert, {})
            if len(group) == 1:
                self._waiting[expert] = {projection: matrix.to("cpu", copy=True)}  # a loader may reuse its buffer
                return
        names = sorted(group)  # gate before up
        for name, tensors in zip(names, quantizer([group[name] for name in names]), strict=True):
            for suffix, tensor in tensors.items():
                self.add(name, expert, suffix, tensor)

    def _check(self, projection: str, role: Role, tensor: Tensor) -> str | None:
        outputs, inputs = self.layout.sizes(projection)
        if role is Role.CODES:
            self._unquantized |= tensor.dtype in validate.WIDE_FLOATS
            return validate.check_codes(tensor, outputs, inputs)
        if role is Role.SCALES:
            format = self.format or validate.scale_format(tensor, inputs, self.declared) or self.declared
            fault = validate.check_scales(tensor, outputs, inputs, format)
            self.format = self.format if fault else format
            return fault
        return validate.check_floats(tensor, outputs) if role is Role.BIAS else validate.check_scalar(tensor)

    def _store(self, projection: str, role: Role, slot: int, tensor: Tensor) -> None:
        """Keep this rank's part. What lies past the end of the matrix stays zero."""
        tensor = tensor if role is Role.BIAS else tensor.view(torch.uint8)
        shape, axis = list(tensor.shape), int(projection == "down")
        if axis < tensor.ndim:
            shape[axis] = self.share.width(self.layout.intermediate) * shape[axis] // self.layout.intermediate
            start = min(self.share.tp_rank * shape[axis], tensor.shape[axis])
            tensor = tensor.narrow(axis, start, min(shape[axis], tensor.shape[axis] - start))
        elif self.share.tp_rank:  # the ranks' outputs are summed, so one of them adds the down bias
            return
        if (projection, role) not in self._stacks:
            size = (max(self.share.slots) + 1, *shape)
            self._stacks[projection, role] = torch.zeros(size, dtype=tensor.dtype, device=self.device)
        self._stacks[projection, role][slot][tuple(slice(size) for size in tensor.shape)].copy_(tensor)

    def problems(self, static: bool = False) -> list[str]:
        """All that would make the layer wrong. Input scales matter only to `static` activations."""
        faults = self._faults | (self._input_faults if static else {})
        problems = [f"{label} {fault}" for label, fault in faults.items()]
        if self._unquantized:
            return problems
        present = {(projection, role) for projection, role, _ in self._seen}
        has_globals = (self.format or self.declared) == "nvfp4" or any(role is Role.GLOBAL for _, role in present)
        for expert, slot in enumerate(self.share.slots):
            for projection in self.layout.projections:
                needed = [Role.CODES] + [Role.SCALES, *[Role.GLOBAL] * has_globals] * (not self.quantizer)
                needed += [Role.BIAS] * (self.layout.biased or (projection, Role.BIAS) in present)
                for role in needed * (slot >= 0) + [Role.INPUT] * (static and expert < self.layout.num_experts):
                    if (projection, role, expert) not in self._seen:
                        problems.append(f"{self.label(projection, expert, role)} is missing")
        for projection in self.layout.projections:
            problems += self._absurd_scales(projection, Role.GLOBAL if has_globals else Role.SCALES)
        return problems

    def _absurd_scales(self, projection: str, culprit: Role) -> list[str]:
        """Scales that are each valid, but give weights that no trained model has."""
        global_scales = self.scalars(projection, Role.GLOBAL)
        reaches = {
            expert: validate.LARGEST_CODE * scale * global_scales.get(expert, 1.0)
            for (each, expert), scale in self._largest_scales.items()
            if each == projection and scale and (culprit is Role.SCALES or expert in global_scales)
        }
        faults = {expert: validate.check_reach(reach) for expert, reach in reaches.items()}
        if (
            len(reaches) >= min(self.layout.num_experts, _TOO_MANY_DEAD)
            and max(reaches.values()) < validate.LEAST_WEIGHT
        ):
            faults[min(reaches)] = f"gives weights below {validate.LEAST_WEIGHT}, as do all the layer's: it is damaged"
        return [f"{self.label(projection, expert, culprit)} {fault}" for expert, fault in faults.items() if fault]

    def label(self, projection: str, expert: int, role: Role) -> str:
        suffix = self._suffixes.get(role, "weight" if role is Role.CODES else role.value)
        return self.layout.label(projection, expert, suffix)

    def scalars(self, projection: str, role: Role) -> dict[int, float]:
        """The sound ones, by expert."""
        found = ((e, self._scalars.get((projection, role, e))) for e in range(len(self.share.slots)))
        return {expert: value for expert, value in found if value is not None}

    def finish(self, static: bool, dtype: torch.dtype | None = None) -> ExpertWeights:
        """`dtype` is that of the biases; by default they keep their own."""
        remedy = "Download or convert the model again."
        if self._foreign:
            remedy = "fp4_moe cannot apply such tensors. Serve this model without it."
        if self._unquantized:
            remedy = (
                f"{self.layout.name} holds unquantized weights. "
                "Add it to the `ignore` or `exclude_modules` list of the quantization config."
            )
        raise_problems(self.problems(), remedy)
        raise_problems(self.problems(static), "nvfp4_static needs every input scale; nvfp4 needs none.")
        assert self.format is not None
        parts = {projection: self._projection(projection, dtype) for projection in self.layout.projections}
        input_scales = None
        if static:  # a token is quantized once for all its experts, so the widest range serves them all
            *first, second = (min(self.scalars(p, Role.INPUT).values()) for p in self.layout.projections)
            input_scales = torch.tensor([min(first), second], dtype=torch.float32, device=self.device)
        return ExpertWeights(self.format, parts.get("gate"), parts["up"], parts["down"], input_scales)

    def _projection(self, projection: str, dtype: torch.dtype | None) -> Projection:
        codes, scales = self._stacks.pop((projection, Role.CODES)), self._stacks.pop((projection, Role.SCALES))
        global_scales = [1.0] * len(codes)
        for expert, value in self.scalars(projection, Role.GLOBAL).items():
            global_scales[self.share.slots[expert]] = value
        bias = self._stacks.pop((projection, Role.BIAS), None)
        return Projection(
            codes,
            scales,
            torch.tensor(global_scales, dtype=torch.float32, device=self.device),
            bias if bias is None or dtype is None else bias.to(dtype),
        )
