"""A checkpoint's weights as floats, however they are stored."""

import math
from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from fp4_moe_plugin.checkpoint import validate
from fp4_moe_plugin.checkpoint.encodings import CODES, PART_SUFFIXES, SCALES, Block, decode, unreadable_method
from fp4_moe_plugin.checkpoint.files import Checkpoint, StoredTensor
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.checkpoint.names import ExpertName, parse, split_projections
from fp4_moe_plugin.errors import CheckpointError, LayoutError

__all__ = ["Block", "DenseExperts", "decode_stored", "fp8_block", "other_tensors"]


def fp8_block(checkpoint: Checkpoint) -> Block:
    """The declared block. It refuses a checkpoint whose weights cannot be decoded at all."""
    quantization = checkpoint.quantization or {}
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
    """Everything but these layers' experts, by the name that it has unquantized.

    A quantized matrix comes with its scales, by suffix. Any other tensor comes alone, under the suffix "".
    """
    tensors = {n: t for n, t in checkpoint.tensors.items() if not ((e := parse(n)) and e.layer in layers)}
    quantized = {
        module
        for name, tensor in tensors.items()
        for module, _, suffix in [name.rpartition(".")]
        if suffix in CODES and tensor.dtype not in validate.WIDE_FLOATS
    }
    grouped: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        module, _, suffix = name.rpartition(".")
        if module in quantized and suffix in PART_SUFFIXES and suffix != "bias":
            grouped[f"{module}.weight"][suffix] = tensor
        else:
            grouped[name][""] = tensor
    return grouped


def decode_stored(name: str, parts: Mapping[str, StoredTensor], block: Block) -> Tensor:
    """One quantized entry of `other_tensors`."""
    return decode(name.removesuffix(".weight"), {suffix: part.read() for suffix, part in parts.items()}, block)


class DenseExperts:
    """Reads a layer that is not FP4, one expert at a time."""

    def __init__(self, layer: StoredLayer, block: Block) -> None:
        self.layout, self._stacking, self._block = layer.layout, layer.stacking, block
        self._entries: dict[int, list[tuple[ExpertName, StoredTensor]]] = defaultdict(list)
        count = self.layout.num_experts
        for name, tensor in layer.entries:
            too_many = (name.expert or 0) >= count or (name.expert is None and tensor.shape[:1] != (count,))
            if name.suffix not in PART_SUFFIXES:
                raise LayoutError(
                    f"{tensor.name} is a part of an expert that fp4_moe cannot apply. "
                    "Use the model's 16-bit release if this is a quantized one, or else do without fp4_moe."
                )
            if too_many and (name.expert is not None or math.prod(tensor.shape) != 1):
                raise CheckpointError(
                    f"{tensor.name} {list(tensor.shape)} has no place in a layer of {count} experts. "
                    "Check that config.json belongs to these weights."
                )
            for expert in range(count) if name.expert is None else [name.expert]:
                self._entries[expert].append((name, tensor.of_expert(expert) if name.expert is None else tensor))
        self.bias_types = {
            projection: tensor.dtype
            for name, tensor in layer.entries
            if name.suffix == "bias"
            for projection in name.projection.split("_")
        }

    def _aligned(self, name: ExpertName, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        """A flat list of scales runs over the outputs, which in a transposed stack are the columns."""
        if name.expert is None and self._stacking.transposed:
            return {
                suffix: part[None] if part.ndim == 1 and suffix in SCALES else part for suffix, part in parts.items()
            }
        return parts

    def read(self, expert: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Its matrices [outputs, inputs] and its biases, by projection. All are whole and finite."""
        stored: dict[ExpertName, dict[str, Tensor]] = defaultdict(dict)
        labels: dict[tuple[str, str], str] = {}
        for name, tensor in self._entries[expert]:
            stored[ExpertName(name.layer, name.expert, name.stored, "weight")][name.suffix] = tensor.read()
            for projection in name.projection.split("_"):
                labels[projection, name.suffix] = tensor.name + f" (expert {expert})" * (name.expert is None)
        found: dict[str, dict[str, Tensor]] = {"weight": {}, "bias": {}}
        for name, parts in stored.items():
            matrix = decode(f"{name.layer}.{expert}.{name.stored}", self._aligned(name, parts), self._block)
            found["weight"].update(split_projections(name, matrix, self._stacking))
            if "bias" in parts:
                found["bias"].update(split_projections(name, parts["bias"], self._stacking))
        for suffix, projections in (("weight", self.layout.projections), ("bias", self.bias_types)):
            for projection in projections:
                shape = self.layout.sizes(projection)[: 2 if suffix == "weight" else 1]
                values = found[suffix].get(projection)
                if fault := "is missing" if values is None else validate.check_floats(values, *shape):
                    label = labels.get((projection, suffix)) or self.layout.label(projection, expert, suffix)
                    raise CheckpointError(f"{label} {fault}. Repair the source, or download it again.")
        return {p: found["weight"][p].contiguous() for p in self.layout.projections}, found["bias"]
