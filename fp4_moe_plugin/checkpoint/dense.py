"""A checkpoint's weights as floats, whether they are stored as such or in FP8 or FP4 with scales."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from fp4_moe_kernels.formats.rows import Quantized
from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_plugin.checkpoint import validate
from fp4_moe_plugin.checkpoint.config import SUFFIXES
from fp4_moe_plugin.checkpoint.dialect import Role
from fp4_moe_plugin.checkpoint.files import Checkpoint, StoredTensor
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.checkpoint.names import ExpertName, parse, split_projections
from fp4_moe_plugin.errors import CheckpointError

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
Block = tuple[int, int] | None


def fp8_block(checkpoint: Checkpoint) -> Block:
    block = (checkpoint.quantization or {}).get("weight_block_size")
    return (block[0], block[1]) if block else None


def decode(label: str, parts: Mapping[str, Tensor], block: Block) -> Tensor:
    """One matrix from its tensors, by suffix. It stays in its own type if it is not quantized."""
    roles = {SUFFIXES[suffix].role: (suffix, t) for suffix, t in parts.items() if suffix in SUFFIXES}
    if Role.CODES not in roles:
        raise CheckpointError(f"{label}.weight is missing. Download the model again.")
    weight = roles[Role.CODES][1]
    if weight.dtype in validate.WIDE_FLOATS:
        return weight
    if Role.SCALES not in roles or not (weight.dtype in _FP8 or validate.is_packed(weight.dtype)):
        raise CheckpointError(
            f"{label} is {validate.describe(weight)} with {'' if Role.SCALES in roles else 'no '}scales. "
            "Only BF16, FP16, FP32, scaled FP8 and FP4 weights can be read."
        )
    scales = roles[Role.SCALES][1]
    if weight.dtype in _FP8:
        return _decode_fp8(label, weight, scales, block)
    outputs, inputs = weight.shape[0], 2 * weight.shape[1]
    format = validate.scale_format(scales, inputs, "nvfp4") or "nvfp4"
    if fault := validate.check_scales(scales, outputs, inputs, format):
        raise CheckpointError(f"{label}.{roles[Role.SCALES][0]} {fault}. Download the model again.")
    values = Quantized(FORMATS[format], weight.view(torch.uint8), scales.view(torch.uint8)).dequantize()
    if Role.GLOBAL in roles:
        suffix, scale = roles[Role.GLOBAL]
        values = values / scale if SUFFIXES[suffix].divides else values * scale
    return values


def _decode_fp8(label: str, weight: Tensor, scales: Tensor, block: Block) -> Tensor:
    """Scales are one in all, one for each row, or one for each block; the last blocks may be partial."""
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales
    values = weight.float()
    sizes = zip(weight.shape, scales.shape, strict=True)
    steps = block if block and scales.numel() > 1 else tuple(size // count for size, count in sizes)
    if scales.shape != tuple(-(size // -max(step, 1)) for size, step in zip(weight.shape, steps, strict=True)):
        raise CheckpointError(
            f"{label} is {validate.describe(weight)}, which its scales of {list(scales.shape)} do not fit. "
            "Check weight_block_size in config.json."
        )
    for rows, row_scales in zip(values.split(steps[0]), scales, strict=True):
        rows *= row_scales.repeat_interleave(steps[1])[: weight.shape[1]]
    return values


def other_tensors(checkpoint: Checkpoint, layers: set[str]) -> dict[str, dict[str, StoredTensor]]:
    """Everything but these layers' experts, by the name that it has unquantized.

    A quantized matrix comes with its scales, by suffix. Any other tensor comes alone, under the suffix "".
    """
    tensors = {n: t for n, t in checkpoint.tensors.items() if not ((e := parse(n)) and e.layer in layers)}
    quantized = {
        module
        for name, tensor in tensors.items()
        for module, _, suffix in [name.rpartition(".")]
        if suffix in ("weight", "weight_packed") and tensor.dtype not in validate.WIDE_FLOATS
    }
    grouped: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        module, _, suffix = name.rpartition(".")
        if module in quantized and suffix in SUFFIXES and suffix != "bias":
            grouped[f"{module}.weight"][suffix] = tensor
        else:
            grouped[name][""] = tensor
    return grouped


def decode_stored(name: str, parts: Mapping[str, StoredTensor], block: Block) -> Tensor:
    """One quantized entry of `other_tensors`."""
    return decode(name.removesuffix(".weight"), {suffix: part.read() for suffix, part in parts.items()}, block)


class DenseExperts:
    """Reads a layer of 8 bits or more, one expert at a time."""

    def __init__(self, layer: StoredLayer, block: Block) -> None:
        self.layout, self._stacking, self._block = layer.layout, layer.stacking, block
        self._entries: dict[int, list[tuple[ExpertName, StoredTensor]]] = defaultdict(list)
        count = self.layout.num_experts
        for name, tensor in layer.entries:
            too_many = (name.expert or 0) >= count or (name.expert is None and tensor.shape[:1] != (count,))
            if too_many or name.suffix not in SUFFIXES:
                raise CheckpointError(
                    f"{tensor.name} {list(tensor.shape)} has no place in a layer of {count} experts. "
                    "Check that config.json belongs to these weights."
                )
            for expert in range(count) if name.expert is None else [name.expert]:
                self._entries[expert].append((name, tensor[expert] if name.expert is None else tensor))
        self.bias_types = {
            projection: tensor.dtype
            for name, tensor in layer.entries
            if name.suffix == "bias"
            for projection in name.projection.split("_")
        }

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
            matrix = decode(f"{name.layer}.{expert}.{name.stored}", parts, self._block)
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
