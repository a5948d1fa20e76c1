"""Reading the tensors that are not routed experts, a piece at a time, for values that no sound model holds."""

import math
import re
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fp4_moe_plugin.checkpoint import encodings, validate
from fp4_moe_plugin.checkpoint.config import SUFFIXES
from fp4_moe_plugin.checkpoint.files import StoredTensor

_PIECE = 2**22  # values
_SAMPLE_OF_SCALES = 2**16  # bytes
# Masks and clipping bounds hold infinities by design.
_MAY_BE_INFINITE = re.compile(r"(?:mask|min|max|sinks?)$")


def is_finite(values: Tensor, infinity_allowed: bool = False) -> bool:
    """Whether a tensor of any type holds no NaN or infinity. It needs little memory beside `values`, on any device."""
    if not (values.dtype in validate.WIDE_FLOATS or values.dtype in validate.FP8_TYPES) or not values.numel():
        return True
    if values.dtype in validate.WIDE_FLOATS:
        bounds = [bound.item() for bound in torch.aminmax(values)]
        return not any(math.isnan(bound) or (math.isinf(bound) and not infinity_allowed) for bound in bounds)
    pieces = values.reshape(-1).split(_PIECE)
    if values.dtype == torch.float8_e4m3fn:  # many times faster than widening it
        return all((piece.view(torch.uint8) & 0x7F).max() < 0x7F for piece in pieces)
    return all(is_finite(piece.float(), infinity_allowed) for piece in pieces)


def non_finite(tensors: Iterable[StoredTensor]) -> Iterator[str]:
    """A line for each of these tensors that holds NaN or infinity."""
    for tensor in tensors:
        if not tensor.dtype.is_floating_point or validate.is_packed(tensor.dtype):
            continue
        step = _PIECE * tensor.dtype.itemsize
        pieces = (tensor.read_bytes(at, min(step, tensor.nbytes - at)) for at in range(0, tensor.nbytes, step))
        infinity_allowed = _MAY_BE_INFINITE.search(tensor.name) is not None
        if not all(is_finite(piece.view(tensor.dtype), infinity_allowed) for piece in pieces):
            yield f"{tensor.name} holds NaN or infinity"


def fault_of_scales(name: str, parts: encodings.Parts) -> str | None:
    """What is wrong with a quantized matrix's scales, or None. A wrong convention shows in its first few scales."""
    codes = encodings.first_present(encodings.CODES, parts)
    suffix = encodings.first_present(encodings.SCALES, parts)
    if codes is None or parts[codes].dtype in validate.WIDE_FLOATS:
        return None
    if suffix is None:
        return f"{parts[codes].name} is quantized, and its scales are missing"
    scales = parts[suffix]
    scale_type = torch.float8_e8m0fnu if scales.dtype == torch.uint8 else scales.dtype
    sample = scales.read_bytes(0, min(scales.nbytes, _SAMPLE_OF_SCALES))
    if not len(sample) or not scale_type.is_floating_point:
        return None
    largest_weight = sample.view(scale_type).float().abs().max().item()
    is_fp4 = encodings.holds_fp4(parts)
    if is_fp4:
        largest_weight *= validate.LARGEST_CODE
    culprit = scales
    if global_suffix := encodings.first_present(encodings.GLOBAL_SCALES, parts):
        culprit = parts[global_suffix]
        global_scale = culprit.read().double()
        if SUFFIXES[global_suffix].divides:
            global_scale = 1 / global_scale
        largest_weight *= global_scale.max().item()
    elif is_fp4 and scale_type == torch.float8_e4m3fn:
        return f"{name} is NVFP4, and its global scale is missing"
    fault = validate.check_reach(largest_weight)
    return f"{culprit.name} {fault}" if fault else None
