"""The ways in which a checkpoint stores one matrix: as floats, or as FP8, FP4 or integer codes with scales.

A matrix comes as its parts: its tensors, by the suffix of their names.
"""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from fp4_moe_kernels.formats.rows import Quantized
from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_plugin.checkpoint import validate
from fp4_moe_plugin.checkpoint.config import SUFFIXES
from fp4_moe_plugin.checkpoint.dialects.base import Json, Role
from fp4_moe_plugin.checkpoint.files import StoredTensor
from fp4_moe_plugin.errors import CheckpointError

Parts = Mapping[str, StoredTensor]
ScaleBlock = tuple[int, int] | None  # rows and columns that share a scale, if the config says

CODES = ("weight_packed", "qweight", "blocks", "weight")
SCALES = ("weight_scale", "weight_scale_inv", "scale_inv", "scale", "scales", "qscale_weight")
GLOBAL_SCALES = ("weight_global_scale", "weight_scale_2")
_OF_ACTIVATIONS = ("input_scale_ub", "input_zero_point", "output_scale", "activation_scale", "qscale_act")
_OF_INTEGERS = ("weight_zero_point", "weight_g_idx", "qzeros", "g_idx")
PART_SUFFIXES = frozenset((*SUFFIXES, *CODES, *SCALES, *_OF_ACTIVATIONS, *_OF_INTEGERS))

_READABLE_METHODS = (
    "compressed-tensors",
    "quark",
    "modelopt",
    "auto-round",
    "gptq",
    "awq",
    "fp8",
    "fbgemm-fp8",
    "deepseek-v4-fp8",
    "mxfp8",
    "mxfp4",
    "gpt-oss-mxfp4",
)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight columns
_USUAL_BLOCK = 128


def first_present(suffixes: tuple[str, ...], parts: Collection[str]) -> str | None:
    return next((suffix for suffix in suffixes if suffix in parts), None)


def unreadable_method(quantization: Json | None) -> str | None:
    """The method's name, if its tensors could pass for one of the encodings here and mean something else."""
    settings = quantization or {}
    method = str(settings.get("quant_method") or "modelopt").lower().replace("_", "-")
    if not method.startswith(_READABLE_METHODS):
        return method
    if method.startswith("gptq") and (settings.get("checkpoint_format") or "gptq") != "gptq":
        return f"{method} ({settings['checkpoint_format']})"
    if method.startswith("awq") and str(settings.get("version") or "gemm").lower() != "gemm":
        return f"{method} ({settings['version']})"
    if method == "auto-round" and settings.get("packing_format") == "auto_round":
        return f"{method} (in its own packing)"
    return None


def holds_fp4(parts: Parts | Mapping[str, Tensor]) -> bool:
    """Whether the matrix is FP4. Any bytes are, except signed bytes with floating-point scales, which are INT8."""
    codes = first_present(CODES, parts)
    scales = first_present(SCALES, parts)
    if codes is None or not validate.is_packed(parts[codes].dtype):
        return False
    return parts[codes].dtype != torch.int8 or scales is None or parts[scales].dtype not in validate.WIDE_FLOATS


def matrix_shape(parts: Parts) -> tuple[int, ...] | None:
    """The shape that one matrix has once decoded, or None if its parts do not tell."""
    suffix = first_present(CODES, parts)
    if suffix is None:
        return None
    codes = parts[suffix]
    if codes.dtype in validate.WIDE_FLOATS or codes.dtype in validate.FP8 or len(codes.shape) != 2:
        return codes.shape
    rows, columns = codes.shape
    if suffix == "qweight":
        return _gptq_or_awq_shape(parts)
    if codes.dtype == torch.int32:
        if "weight_shape" in parts:
            return tuple(int(size) for size in parts["weight_shape"].read().flatten())
        return rows, 8 * columns
    return (rows, 2 * columns) if holds_fp4(parts) else codes.shape


def _gptq_or_awq_shape(parts: Parts | Mapping[str, Tensor]) -> tuple[int, int] | None:
    """The matrix's (outputs, inputs). Both store it transposed: GPTQ packs the inputs into words, AWQ the outputs."""
    if any(name not in parts or len(parts[name].shape) != 2 for name in ("qweight", "scales", "qzeros")):
        return None
    rows, columns = parts["qweight"].shape
    outputs = parts["scales"].shape[1]
    if columns != outputs:
        return outputs, rows
    return outputs, rows * outputs // max(parts["qzeros"].shape[1], 1)


def decode(label: str, parts: Mapping[str, Tensor], block: ScaleBlock) -> Tensor:
    """A matrix's values: in its own type if it is not quantized, and else FP32. `label` names it in errors."""
    codes_suffix = first_present(CODES, parts)
    if codes_suffix is None:
        raise CheckpointError(f"{label}.weight is missing. Download the model again.")
    codes = parts[codes_suffix]
    if codes.dtype in validate.WIDE_FLOATS:
        return codes
    scales_suffix = first_present(SCALES, parts)
    if scales_suffix is None:
        raise CheckpointError(f"{label} is {validate.describe(codes)} with no scales. Download the model again.")
    scales = parts[scales_suffix]
    if codes.ndim != 2:
        raise _unreadable(label, codes)
    if holds_fp4(parts):
        values = _decode_fp4(label, codes, scales_suffix, parts)
    elif codes.dtype in validate.FP8 or codes.dtype == torch.int8:
        values = codes.float()
        if "weight_zero_point" in parts:
            values -= _spread(label, parts["weight_zero_point"].float(), values, block)
        values *= _spread(label, _as_floats(scales), values, block)
    elif codes.dtype == torch.int32 and codes_suffix == "weight_packed":
        values = _decode_packed_integers(label, codes, scales, parts)
    elif codes.dtype == torch.int32 and codes_suffix == "qweight":
        values = _decode_gptq_or_awq(label, parts)
    else:
        raise _unreadable(label, codes)
    low, high = torch.aminmax(values)
    if fault := validate.check_reach(max(-low.item(), high.item())):
        raise CheckpointError(f"{label}.{scales_suffix} {fault}. Quantize the model again.")
    return values


def _unreadable(label: str, codes: Tensor) -> CheckpointError:
    return CheckpointError(
        f"{label} is {validate.describe(codes)}, in an encoding that fp4_moe cannot read. "
        "Use the model's 16-bit or FP8 release."
    )


def _as_floats(scales: Tensor) -> Tensor:
    """The scales in FP32. Plain bytes are taken for E8M0."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def _decode_fp4(label: str, codes: Tensor, scales_suffix: str, parts: Mapping[str, Tensor]) -> Tensor:
    scales = parts[scales_suffix]
    inputs = 2 * codes.shape[1]
    format = validate.scale_format(scales, inputs, "nvfp4") or "nvfp4"
    if fault := validate.check_scales(scales, len(codes), inputs, format):
        raise CheckpointError(f"{label}.{scales_suffix} {fault}. Download the model again.")
    values = Quantized(FORMATS[format], codes.view(torch.uint8), scales.view(torch.uint8)).dequantize()
    for suffix, scale in parts.items():
        if suffix in SUFFIXES and SUFFIXES[suffix].role is Role.GLOBAL:
            values = values / scale if SUFFIXES[suffix].divides else values * scale
    return values


def _spread(label: str, scales: Tensor, matrix: Tensor, block: ScaleBlock) -> Tensor:
    """Scales, repeated until they broadcast against the matrix.

    They may be one in all, one for each half of the rows, for each row or for each block. The last blocks may be
    partial.
    """
    if scales.ndim == 4:  # ModelOpt: [blocks down, 1, blocks across, 1]
        scales = scales.squeeze(3).squeeze(1)
    if scales.ndim < 2:
        scales = scales.reshape(-1, 1)
    steps = _block_of(matrix.shape, scales.shape, block)
    if steps is None:
        raise CheckpointError(
            f"{label} is {list(matrix.shape)}, which its scales of {list(scales.shape)} do not fit. "
            "Check the block size in config.json."
        )
    for axis in (1, 0):
        if 1 < scales.shape[axis] < matrix.shape[axis]:
            scales = scales.repeat_interleave(steps[axis], axis).narrow(axis, 0, matrix.shape[axis])
    return scales


def _block_of(shape: torch.Size, counts: torch.Size, declared: ScaleBlock) -> ScaleBlock:
    """The block that cuts a matrix of `shape` into `counts` blocks down and across, or None if none does."""
    if len(counts) != 2 or 0 in counts:
        return None
    candidates = [declared or (_USUAL_BLOCK, _USUAL_BLOCK)]
    if shape[0] % counts[0] == 0 and shape[1] % counts[1] == 0:
        candidates.append((shape[0] // counts[0], shape[1] // counts[1]))
    for rows, columns in candidates:
        if counts == (math.ceil(shape[0] / rows), math.ceil(shape[1] / columns)):
            return rows, columns
    return None


def _unpack(words: Tensor, bits: int) -> Tensor:
    """The unsigned fields of int32 [rows, words], lowest first, as int32 [rows, words * 32 / bits]."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    return ((words[..., None] >> shifts) & (2**bits - 1)).flatten(1)


def _decode_packed_integers(label: str, words: Tensor, scales: Tensor, parts: Mapping[str, Tensor]) -> Tensor:
    """compressed-tensors: codes are packed along the inputs, and zero points along the outputs."""
    inputs = int(parts["weight_shape"].flatten()[-1]) if "weight_shape" in parts else 8 * words.shape[1]
    bits = next((bits for bits in (4, 8) if math.ceil(inputs * bits / 32) == words.shape[1]), None)
    if bits is None:
        raise _unreadable(label, words)
    values = _unpack(words, bits)[:, :inputs].float() - 2 ** (bits - 1)
    groups = parts.get("weight_g_idx")

    def spread(numbers: Tensor) -> Tensor:
        if groups is None or groups.min() < 0:  # -1 says that the columns are in their own order
            return _spread(label, numbers.float(), values, None)
        return _by_group(label, numbers.float(), groups, values)

    zeros = parts.get("weight_zero_point")
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = _unpack(zeros.T, bits).T[: len(values)] - 2 ** (bits - 1)
    if zeros is not None:
        values -= spread(zeros)
    return values * spread(scales)


def _by_group(label: str, numbers: Tensor, groups: Tensor, matrix: Tensor) -> Tensor:
    """Scales or zero points [outputs, groups] as [outputs, inputs]. groups: integers [inputs], each input's group."""
    fits = numbers.ndim == 2 and len(numbers) == len(matrix) and groups.shape == matrix.shape[1:]
    if not fits or groups.min() < 0 or groups.max() >= numbers.shape[1]:
        raise CheckpointError(f"{label} has a g_idx that does not fit its scales. Download the model again.")
    return numbers[:, groups.long()]


def _decode_gptq_or_awq(label: str, parts: Mapping[str, Tensor]) -> Tensor:
    words = parts["qweight"]
    scales = parts["scales"]
    shape = _gptq_or_awq_shape(parts)
    bits = 32 * parts["qzeros"].shape[1] // shape[0] if shape else 0
    is_awq = words.shape[1] != scales.shape[-1]
    readable_bits = (4,) if is_awq else (4, 8)
    if bits not in readable_bits:
        raise _unreadable(label, words)
    zeros = _unpack(parts["qzeros"], bits)
    if is_awq:
        values = _unpack(words, bits).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T.float()
        zeros = zeros.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)
    else:
        values = _unpack(words.T, bits).float()
        zeros = (zeros + 1) % 2**bits  # GPTQ stores each zero point less one
    groups = parts.get("g_idx", torch.arange(values.shape[1]) * len(scales) // values.shape[1])
    return (values - _by_group(label, zeros.T, groups, values)) * _by_group(label, scales.T.float(), groups, values)
