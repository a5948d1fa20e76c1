"""Gathering one layer's tensors, in any order and dialect, into `ExpertWeights`.

A server's loader, `load_experts` and `fp4-moe check` all feed a `Collector`, so they find the same faults.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fp4_moe_kernels import ExpertWeights, Projection
from fp4_moe_plugin.checkpoint import validate
from fp4_moe_plugin.checkpoint.config import SUFFIXES, Declaration
from fp4_moe_plugin.checkpoint.dialects.base import Role, Scheme
from fp4_moe_plugin.checkpoint.layout import LayerLayout
from fp4_moe_plugin.checkpoint.names import ExpertName, Stacking, split_projections
from fp4_moe_plugin.errors import raise_problems
from fp4_moe_plugin.loading.share import Share
from fp4_moe_plugin.rounding.search import ROUNDING_FORMATS, round_group

_TOO_MANY_DEAD = 4  # a rank with fewer experts than this may hold only dead ones


class _Key(NamedTuple):
    """Names one tensor of one expert, whatever the dialect calls it."""

    projection: str
    role: Role
    expert: int


class Collector:
    """Checks each tensor as it comes, and keeps this rank's `share` of it. On the meta device it only checks.

    quantize_to: the weight format that unquantized matrices become, or None if they are a fault. It starts as nvfp4
        for an unquantized checkpoint.
    format: the weight format that the tensors have shown, or None until they have.
    all_zero: the names of block scales that are zero throughout.
    """

    def __init__(
        self, layout: LayerLayout, declaration: Declaration, device: torch.device, share: Share | None = None
    ) -> None:
        self.layout = layout
        self.device = device
        self.share = share or Share(expert_map=range(layout.num_experts))
        self._declared = declaration.scheme(layout.name)
        self.quantize_to = None if declaration.dialect else self._declared.weights
        self.format: str | None = None
        self.all_zero: list[str] = []

        self._seen: set[_Key] = set()
        self._stacks: dict[tuple[str, Role], Tensor] = {}  # by projection; each is [local experts, ...]
        self._scalars: dict[_Key, float] = {}
        self._largest_scales: dict[_Key, float] = {}
        self._waiting: dict[int, dict[str, Tensor]] = {}  # by expert: an unquantized gate or up, without the other

        self._faults: dict[str, str] = {}  # by the tensor's name
        self._input_scale_faults: dict[str, str] = {}
        self._has_unquantized_codes = False
        self._has_unknown_suffix = False  # one that no dialect has, such as an AWQ scale's
        self._suffixes: dict[Role, str] = {}  # to name a missing tensor as this checkpoint would
        if declaration.dialect:
            self._suffixes = {meaning.role: suffix for suffix, meaning in declaration.dialect.suffixes.items()}

    def __len__(self) -> int:
        """How many tensors have come. An unquantized matrix counts as those that it becomes."""
        return len(self._seen) + len(self._faults)

    @property
    def scheme(self) -> Scheme:
        """What the config declares, but with the weight format that the tensors show."""
        return replace(self._declared, weights=self.format or self._declared.weights)

    def add_stored(self, label: str, name: ExpertName, tensor: Tensor, stacking: Stacking) -> None:
        """A tensor as a checkpoint holds it: of one expert or all, of one projection or two. `label` is its name."""
        for expert, of_expert in self._split_experts(label, name, tensor):
            for projection, part in split_projections(name, of_expert, stacking):
                part_label = label if part.shape == tensor.shape else f"{label} (each {projection} part)"
                for copy in range(expert, len(self.share.expert_map), self.layout.num_experts):
                    self.add(projection, copy, name.suffix, part, part_label)

    def _split_experts(self, label: str, name: ExpertName, tensor: Tensor) -> list[tuple[int, Tensor]]:
        """Each expert that a stored tensor covers, with its part."""
        count = self.layout.num_experts
        if name.expert is not None:
            if name.expert >= count:
                self._faults[label] = f"has no place in a layer of {count} experts"
            return [(name.expert, tensor)]
        if tensor.numel() == 1:  # one scalar for all
            tensor = tensor.reshape(1).expand(count)
        if len(tensor) != count:
            self._faults[label] = f"is {validate.describe(tensor)}, but the layer has {count} experts"
        return list(enumerate(tensor[:count]))

    def add(self, projection: str, expert: int, suffix: str, tensor: Tensor, label: str | None = None) -> bool:
        """A tensor of one projection of one expert, not yet cut for tensor parallelism. False if another rank's."""
        label = label or self.layout.label(projection, expert, suffix)
        if suffix not in SUFFIXES:
            self._has_unknown_suffix = True
        if suffix not in SUFFIXES or expert >= len(self.share.expert_map) or projection not in self.layout.projections:
            self._faults[label] = f"has no place in a layer of {self.layout.num_experts} FP4 experts"
            return True

        role = SUFFIXES[suffix].role
        is_local = self.share.holds(expert)
        if role is Role.INPUT:
            # All ranks must agree on input scales, so each keeps every expert's. It may come to a spare copy alone.
            self._add_tensor(_Key(projection, role, expert % self.layout.num_experts), suffix, tensor, label)
        elif is_local and self.quantize_to and is_unquantized(suffix, tensor):
            self._add_unquantized(_Key(projection, role, expert), tensor, self.quantize_to, label)
        elif is_local and role is not Role.UNUSED:
            self._add_tensor(_Key(projection, role, expert), suffix, tensor, label)
        return is_local

    def _add_tensor(self, key: _Key, suffix: str, tensor: Tensor, label: str) -> None:
        self._seen.add(key)
        self._suffixes[key.role] = suffix
        if fault := self._check(key, tensor):
            faults = self._input_scale_faults if key.role is Role.INPUT else self._faults
            faults[label] = fault
            return
        divides = SUFFIXES[suffix].divides
        if key.role is Role.GLOBAL:  # kept as the factor that decodes
            self._scalars[key] = 1 / tensor.item() if divides else tensor.item()
        elif key.role is Role.INPUT:  # kept as the factor that encodes
            self._scalars[key] = tensor.item() if divides else 1 / tensor.item()
        else:
            self._store(key, tensor)
        if key.role is Role.SCALES:
            self._largest_scales[key] = validate.largest_scale(tensor, self.scheme.weights)
            if not self._largest_scales[key]:
                self.all_zero.append(label)

    def _check(self, key: _Key, tensor: Tensor) -> str | None:
        """The tensor's fault in words, or None. The first sound block scales settle `format`."""
        outputs, inputs = self.layout.sizes(key.projection)
        if key.role is Role.CODES:
            if tensor.dtype in validate.WIDE_FLOATS:
                self._has_unquantized_codes = True
            return validate.check_codes(tensor, outputs, inputs)
        if key.role is Role.SCALES:
            declared = self._declared.weights
            format = self.format or validate.scale_format(tensor, inputs, declared) or declared
            fault = validate.check_scales(tensor, outputs, inputs, format)
            if not fault:
                self.format = format
            return fault
        if key.role is Role.BIAS:
            return validate.check_floats(tensor, outputs)
        return validate.check_scalar(tensor)

    def _add_unquantized(self, key: _Key, matrix: Tensor, format: str, label: str) -> None:
        """matrix: floats [outputs, inputs]. It gets the very bytes that the converter writes by default."""
        self._seen.update(key._replace(role=role) for role in _roles_of(format))
        self.format = self.format or format
        if self.format != format:
            self._faults[label] = f"would become {format}, but other tensors of the layer are {self.format}"
        elif fault := validate.check_unquantized(matrix, *self.layout.sizes(key.projection)):
            self._faults[label] = fault
        elif self.device.type != "meta" and (matrices := self._group_with(key, matrix)):
            self._quantize(key.expert, matrices, format, label)

    def _group_with(self, key: _Key, matrix: Tensor) -> dict[str, Tensor] | None:
        """By projection, the matrices that share a global scale with this one; None while one has yet to come."""
        if key.projection == "down" or not self.layout.gated:
            return {key.projection: matrix}
        pair = self._waiting.pop(key.expert, {}) | {key.projection: matrix}
        if len(pair) == 2:
            return {"gate": pair["gate"], "up": pair["up"]}
        self._waiting[key.expert] = {key.projection: matrix.to("cpu", copy=True)}  # a loader may reuse its buffer
        return None

    def _quantize(self, expert: int, matrices: dict[str, Tensor], format: str, label: str) -> None:
        on_device = [matrix.to(self.device) for matrix in matrices.values()]
        rounded = round_group(on_device, ROUNDING_FORMATS[format], searches=True)
        for projection, quantized in zip(matrices, rounded, strict=True):
            assert quantized.scales is not None
            self._store(_Key(projection, Role.CODES, expert), quantized.data)
            self._store(_Key(projection, Role.SCALES, expert), quantized.scales)
            if quantized.global_scale is None:
                continue
            if validate.check_scalar(quantized.global_scale):
                self._faults[label] = "holds values too large for FP32"
            else:
                self._scalars[_Key(projection, Role.GLOBAL, expert)] = 1 / quantized.global_scale.item()

    def _store(self, key: _Key, tensor: Tensor) -> None:
        """Copy this rank's slice of codes, block scales or a bias into its stack. Any padding stays zero."""
        if self.device.type == "meta":
            return
        if key.role is not Role.BIAS:
            tensor = tensor.view(torch.uint8)
        if key.role is Role.BIAS and key.projection == "down":
            if self.share.tp_rank > 0:  # the ranks' outputs are summed, so only one adds this bias
                return
            padded_shape = list(tensor.shape)
        else:
            axis = 1 if key.projection == "down" else 0
            tensor, padded_shape = self.share.cut(tensor, axis, self.layout.intermediate)
        if (key.projection, key.role) not in self._stacks:
            zeros = torch.zeros(self.share.num_local, *padded_shape, dtype=tensor.dtype, device=self.device)
            self._stacks[key.projection, key.role] = zeros
        padded = self._stacks[key.projection, key.role][self.share.expert_map[key.expert]]
        padded[tuple(slice(length) for length in tensor.shape)].copy_(tensor)

    def problems(self, static: bool = False) -> list[str]:
        """All that would make the layer wrong. Input scales matter only to `static` activations."""
        faults = self._faults | self._input_scale_faults if static else self._faults
        problems = [f"{label} {fault}" for label, fault in faults.items()]
        if self._has_unquantized_codes:  # so its scales are absent too, which need not be said
            return problems
        has_globals = self.scheme.weights == "nvfp4" or any(key.role is Role.GLOBAL for key in self._seen)
        for key in self._needed(has_globals, static):
            if key not in self._seen:
                problems.append(f"{self.label(key.projection, key.expert, key.role)} is missing")
        for projection in self.layout.projections:
            problems += self._absurd_scales(projection, culprit=Role.GLOBAL if has_globals else Role.SCALES)
        return problems

    def _needed(self, has_globals: bool, static: bool) -> Iterator[_Key]:
        """Every tensor that this rank must get. If one expert's projection has a bias, all experts' must."""
        biased = {key.projection for key in self._seen if key.role is Role.BIAS}
        for expert in range(len(self.share.expert_map)):
            for projection in self.layout.projections:
                codes = _Key(projection, Role.CODES, expert)
                if self.share.holds(expert):
                    yield codes
                    if codes in self._seen or not self.quantize_to:  # an unquantized matrix would bring its scales
                        yield _Key(projection, Role.SCALES, expert)
                        if has_globals:
                            yield _Key(projection, Role.GLOBAL, expert)
                    if self.layout.biased or projection in biased:
                        yield _Key(projection, Role.BIAS, expert)
                if static and expert < self.layout.num_experts:
                    yield _Key(projection, Role.INPUT, expert)

    def _absurd_scales(self, projection: str, culprit: Role) -> list[str]:
        """Scales that are each valid, but give weights that no trained model has. Messages name the `culprit`."""
        global_scales = self.scalars(projection, Role.GLOBAL)
        largest_weights = {}
        for key, block_scale in self._largest_scales.items():
            has_all_scales = culprit is Role.SCALES or key.expert in global_scales
            if key.projection == projection and block_scale and has_all_scales:
                largest_weights[key.expert] = validate.LARGEST_CODE * block_scale * global_scales.get(key.expert, 1.0)
        faults = {expert: validate.check_reach(largest) for expert, largest in largest_weights.items()}
        has_enough_experts = len(largest_weights) >= min(self.layout.num_experts, _TOO_MANY_DEAD)
        if has_enough_experts and max(largest_weights.values()) < validate.LEAST_WEIGHT:
            first = min(largest_weights)
            faults[first] = f"gives weights below {validate.LEAST_WEIGHT}, as do all the layer's: it is damaged"
        return [f"{self.label(projection, expert, culprit)} {fault}" for expert, fault in faults.items() if fault]

    def label(self, projection: str, expert: int, role: Role) -> str:
        """The name that this checkpoint would give to a tensor."""
        default = "weight" if role is Role.CODES else role.value
        return self.layout.label(projection, expert, self._suffixes.get(role, default))

    def scalars(self, projection: str, role: Role) -> dict[int, float]:
        """By expert, the sound global scales or input scales of a projection."""
        keys = (_Key(projection, role, expert) for expert in range(len(self.share.expert_map)))
        return {key.expert: self._scalars[key] for key in keys if key in self._scalars}

    def finish(self, static: bool, bias_dtype: torch.dtype | None = None) -> ExpertWeights:
        """This rank's weights, or a `CheckpointError` with every problem. By default biases keep their type."""
        raise_problems(self.problems(), self._remedy())
        raise_problems(self.problems(static), "nvfp4_static needs every input scale; nvfp4 needs none.")
        return ExpertWeights(
            format=self.scheme.weights,
            gate=self._take("gate", bias_dtype) if self.layout.gated else None,
            up=self._take("up", bias_dtype),
            down=self._take("down", bias_dtype),
            input_scales=self._input_scales() if static else None,
        )

    def _remedy(self) -> str:
        if self._has_unquantized_codes:
            return (
                f"{self.layout.name} holds unquantized weights. "
                "Add it to the `ignore` or `exclude_modules` list of the quantization config."
            )
        if self._has_unknown_suffix:
            return "fp4_moe cannot apply such tensors. Serve this model without it."
        return "Download or convert the model again."

    def _take(self, projection: str, bias_dtype: torch.dtype | None) -> Projection:
        """The collector lets go of these stacks, so that their memory is freed once the layer is built."""
        global_scales = [1.0] * self.share.num_local
        for expert, value in self.scalars(projection, Role.GLOBAL).items():
            global_scales[self.share.expert_map[expert]] = value
        bias = self._stacks.pop((projection, Role.BIAS), None)
        if bias is not None and bias_dtype is not None:
            bias = bias.to(bias_dtype)
        return Projection(
            codes=self._stacks.pop((projection, Role.CODES)),
            scales=self._stacks.pop((projection, Role.SCALES)),
            global_scales=torch.tensor(global_scales, dtype=torch.float32, device=self.device),
            bias=bias,
        )

    def _input_scales(self) -> Tensor:
        """FP32 [2], for the two GEMMs. A token is quantized once for all its experts, so the widest range is used."""
        least = {name: min(self.scalars(name, Role.INPUT).values()) for name in self.layout.projections}
        second = least.pop("down")
        return torch.tensor([min(least.values()), second], dtype=torch.float32, device=self.device)


def is_unquantized(suffix: str, tensor: Tensor) -> bool:
    """Whether this is a matrix of 16-bit or wider floats, in the place of packed codes."""
    return suffix in SUFFIXES and SUFFIXES[suffix].role is Role.CODES and tensor.dtype in validate.WIDE_FLOATS


def count_tensors(weights: ExpertWeights) -> int:
    """The `len` of a collector that holds these weights, without their input scales."""
    projections = weights.projections.values()
    biases = sum(projection.bias is not None for projection in projections)
    return weights.num_experts * (len(projections) * len(_roles_of(weights.format)) + biases)


def _roles_of(format: str) -> tuple[Role, ...]:
    """The tensors that make up one matrix."""
    return (Role.CODES, Role.SCALES, Role.GLOBAL) if format == "nvfp4" else (Role.CODES, Role.SCALES)
