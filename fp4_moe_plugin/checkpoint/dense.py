"""A checkpoint's weights as floats, however they are stored."""

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from fp4_moe_plugin.checkpoint import validate
from fp4_moe_plugin.checkpoint.dialects.base import Json
from fp4_moe_plugin.checkpoint.encodings import (
    CODES,
    PART_SUFFIXES,
    SCALES,
    Parts,
    ScaleBlock,
    decode,
    unreadable_method,
)
from fp4_moe_plugin.checkpoint.files import Checkpoint, StoredTensor
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.checkpoint.names import ExpertName, parse, split_projections
from fp4_moe_plugin.errors import CheckpointError, LayoutError

PLAIN = ""  # the suffix under which `other_tensors` gives a tensor that is not a part of a quantized matrix


class Expert(NamedTuple):
    """One expert in floats. By projection: matrices [outputs, inputs], and any biases [outputs]."""

    matrices: dict[str, Tensor]
    biases: dict[str, Tensor]

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> "Expert":
        """The same expert with its matrices on `device`, and perhaps of another type."""
        matrices = {projection: matrix.to(device, dtype) for projection, matrix in self.matrices.items()}
        return Expert(matrices, self.biases)


def declared_scale_block(checkpoint: Checkpoint) -> ScaleBlock:
    return scale_block_of(checkpoint.quantization or {})


def scale_block_of(quantization: Json) -> ScaleBlock:
    """The rows and columns that share a scale, if the config says. Refuses weights that cannot be decoded at all."""
    if method := unreadable_method(quantization):
        raise LayoutError(
            f"The checkpoint is quantized with {method}, which fp4_moe cannot read. "
            "Use the model's 16-bit or FP8 release."
        )
    groups = (quantization.get("config_groups") or {}).values()
    blocks = [quantization.get("weight_block_size")]
    blocks += [(group.get("weights") or {}).get("block_structure") for group in groups if isinstance(group, dict)]
    match next(filter(None, blocks), None):
        case None:
            return None
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
        case other:
            raise CheckpointError(f"The quantization config has the block {other!r}, not two sizes. Correct it.")


def other_tensors(checkpoint: Checkpoint, layers: set[str]) -> dict[str, dict[str, StoredTensor]]:
    """Everything but the experts of the named layers, by the name that it has unquantized.

    A quantized matrix comes with its scales, by suffix. Any other tensor comes alone, under the suffix `PLAIN`.
    """
    tensors = []
    quantized_modules = set()
    for name, tensor in checkpoint.tensors.items():
        expert_name = parse(name)
        if expert_name and expert_name.layer in layers:
            continue
        tensors.append(tensor)
        module, _, suffix = name.rpartition(".")
        if suffix in CODES and tensor.dtype not in validate.WIDE_FLOATS:
            quantized_modules.add(module)
    grouped: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for tensor in tensors:
        module, _, suffix = tensor.name.rpartition(".")
        if module in quantized_modules and suffix in PART_SUFFIXES and suffix != "bias":
            grouped[f"{module}.weight"][suffix] = tensor
        else:
            grouped[tensor.name][PLAIN] = tensor
    return grouped


def is_plain(parts: Parts) -> bool:
    """Whether an entry of `other_tensors` is one tensor, and not a quantized matrix with its scales."""
    return PLAIN in parts


def decode_stored(name: str, parts: Parts, block: ScaleBlock) -> Tensor:
    """Reads a quantized entry of `other_tensors`, as FP32 [outputs, inputs]."""
    return decode(name.removesuffix(".weight"), {suffix: part.read() for suffix, part in parts.items()}, block)


def read_matrix(name: str, parts: Parts, block: ScaleBlock) -> Tensor:
    """Reads a matrix among `other_tensors`, quantized or not, as finite floats [outputs, inputs]."""
    matrix = parts[PLAIN].read() if is_plain(parts) else decode_stored(name, parts, block)
    require_finite(name, matrix)
    return matrix


def require_finite(name: str, values: Tensor) -> None:
    if fault := validate.check_floats(values, *values.shape):
        raise CheckpointError(f"{name} {fault}. Repair the source, or download it again.")


class DenseExperts:
    """Reads a layer that is not FP4, one expert at a time."""

    def __init__(self, layer: StoredLayer, block: ScaleBlock) -> None:
        self.layout = layer.layout
        self.bias_types: dict[str, torch.dtype] = {}  # by projection
        self._stacking = layer.stacking
        self._block = block
        self._entries: dict[int, list[tuple[ExpertName, StoredTensor]]] = defaultdict(list)  # by expert
        for name, tensor in layer.entries:
            self._require_usable(name, tensor)
            if name.expert is None:
                for expert in range(self.layout.num_experts):
                    self._entries[expert].append((name, tensor.of_expert(expert)))
            else:
                self._entries[name.expert].append((name, tensor))
            if name.suffix == "bias":
                self.bias_types |= dict.fromkeys(name.projections, tensor.dtype)

    def _require_usable(self, name: ExpertName, tensor: StoredTensor) -> None:
        if name.suffix not in PART_SUFFIXES:
            raise LayoutError(
                f"{tensor.name} is a part of an expert that fp4_moe cannot apply. "
                "Use the model's 16-bit release if this is a quantized one, or else do without fp4_moe."
            )
        count = self.layout.num_experts
        if name.expert is None:  # a stack of all experts, or one value that they share
            fits = tensor.shape[:1] == (count,) or math.prod(tensor.shape) == 1
        else:
            fits = name.expert < count
        if not fits:
            raise CheckpointError(
                f"{tensor.name} {list(tensor.shape)} has no place in a layer of {count} experts. "
                "Check that config.json belongs to these weights."
            )

    def read(self, expert: int) -> Expert:
        """The expert with this number. All its tensors are whole and finite."""
        stored: dict[ExpertName, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in self._entries[expert]:
            stored[name.matrix][name.suffix] = tensor.read()
        matrices: dict[str, Tensor] = {}
        biases: dict[str, Tensor] = {}
        for name, parts in stored.items():
            matrix = decode(f"{name.layer}.{expert}.{name.stored}", self._aligned(name, parts), self._block)
            matrices.update(split_projections(name, matrix, self._stacking))
            if "bias" in parts:
                biases.update(split_projections(name, parts["bias"], self._stacking))
        for projection in self.layout.projections:
            self._require_sound(matrices.get(projection), expert, projection, "weight")
        for projection in self.bias_types:
            self._require_sound(biases.get(projection), expert, projection, "bias")
        return Expert({projection: matrices[projection].contiguous() for projection in self.layout.projections}, biases)

    def _aligned(self, name: ExpertName, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        """The same parts, ready to decode. Flat scales run over the outputs, which a transposed stack has last."""
        if name.expert is None and self._stacking.transposed:
            return {
                suffix: part[None] if part.ndim == 1 and suffix in SCALES else part for suffix, part in parts.items()
            }
        return parts

    def _require_sound(self, values: Tensor | None, expert: int, projection: str, suffix: str) -> None:
        outputs, inputs = self.layout.sizes(projection)
        shape = (outputs, inputs) if suffix == "weight" else (outputs,)
        fault = "is missing" if values is None else validate.check_floats(values, *shape)
        if fault:
            label = self._label(expert, projection, suffix)
            raise CheckpointError(f"{label} {fault}. Repair the source, or download it again.")

    def _label(self, expert: int, projection: str, suffix: str) -> str:
        """The name of the stored tensor that holds this, or else the name that it should have."""
        for name, tensor in self._entries[expert]:
            if name.suffix == suffix and projection in name.projections:
                return f"{tensor.name} (expert {expert})" if name.expert is None else tensor.name
        return self.layout.label(projection, expert, suffix)
