"""Reading the tensors that are not routed experts, a piece at a time, for values that no sound model holds."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping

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
    """It needs little memory beside `values`, on any device. Integers and FP4 codes are always finite."""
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
    for tensor in tensors:
        if not tensor.dtype.is_floating_point or validate.is_packed(tensor.dtype):
            continue
        step = _PIECE * tensor.dtype.itemsize
        pieces = (tensor.read_bytes(at, min(step, tensor.nbytes - at)) for at in range(0, tensor.nbytes, step))
        infinity_allowed = _MAY_BE_INFINITE.search(tensor.name) is not None
        if not all(is_finite(piece.view(tensor.dtype), infinity_allowed) for piece in pieces):
            yield f"{tensor.name} holds NaN or infinity"


def fault_of_scales(name: str, parts: Mapping[str, StoredTensor]) -> str | None:
    """Of a quantized matrix. Only its first scales are read, since a wrong convention shows in all of them."""
    codes = encodings.first_present(encodings.CODES, parts)
    suffix = encodings.first_present(encodings.SCALES, parts)
    if codes is None or parts[codes].dtype in validate.WIDE_FLOATS:
        return None
    if suffix is None:
        return f"{parts[codes].name} is quantized, and its scales are missing"
    scales, culprit = parts[suffix], parts[suffix].name
    sample = scales.read_bytes(0, min(scales.nbytes, _SAMPLE_OF_SCALES))
    if not len(sample) or not (scales.dtype.is_floating_point or scales.dtype == torch.uint8):
        return None
    largest = sample.view(torch.float8_e8m0fnu if scales.dtype == torch.uint8 else scales.dtype).float().abs().max()
    reach = largest.item() * (validate.LARGEST_CODE if encodings.holds_fp4(parts) else 1)
    if outer := encodings.first_present(encodings.GLOBAL_SCALES, parts):
        culprit, scale = parts[outer].name, parts[outer].read().double()
        reach *= (1 / scale if SUFFIXES[outer].divides else scale).max().item()
    elif encodings.holds_fp4(parts) and scales.dtype == torch.float8_e4m3fn:
        return f"{name} is NVFP4, and its global scale is missing"
    fault = validate.check_reach(reach)
    return fault and f"{culprit} {fault}"
