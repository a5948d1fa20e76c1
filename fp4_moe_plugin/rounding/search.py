"""Weights to four bits without data: nearest rounding, and a search for each block's best scale."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from fp4_moe_kernels.formats.codes import E2M1, pack_nibbles
from fp4_moe_kernels.formats.rows import Quantized, block_scales, element_multipliers, quantize_torch
from fp4_moe_kernels.formats.spec import NVFP4_RANGE, Format, get_format

# What weights are rounded with, by the name of the format that they get: NVFP4 has one global scale for a matrix.
ROUNDING_FORMATS = {"nvfp4": get_format("nvfp4_static"), "mxfp4": get_format("mxfp4", "even")}

# Scale codes tried, counted from the one that the block's maximum gives. For NVFP4 this window finds what
# a full search does. Its top is twice that scale, so the largest block gets 256 and not 448.
_OFFSETS = {"e4m3": range(-4, 9), "e8m0": range(-1, 2)}
_SEARCH_RANGE = get_format("nvfp4", "search").row_range
LARGEST_SCALE_CODE = {"e4m3": 0x7E, "e8m0": 0xFD}
_CANDIDATE_BITS = 4  # a block has at most 16 candidates
_LEVELS_PER_UNIT = 40  # of the error table; a code step is 20 to 80 levels
_LEVELS = 10 * _LEVELS_PER_UNIT  # a subnormal scale can leave values of up to 9
_CPU_CHUNK = 2**19  # values at once, so that the temporaries stay in the caches
_GPU_CHUNK = 2**26


def global_scale_for(amax: float, format: Format, searches: bool, device: torch.device) -> Tensor | None:
    """The FP32 scalar G that NVFP4 multiplies weights of up to `amax` by, or None for MXFP4.

    It and its reciprocal are normal numbers, whatever the weights.
    """
    if format.scale != "e4m3":
        return None
    top = _SEARCH_RANGE if searches else NVFP4_RANGE
    scale = min(top / amax, 2.0**100) if amax else 1.0
    return torch.tensor(scale, dtype=torch.float32, device=device)


def largest_magnitude(matrix: Tensor) -> float:
    low, high = torch.aminmax(matrix)
    return max(-low.item(), high.item())


def _candidate_scales(nearest: Tensor, format: Format) -> Tensor:
    """The scale codes to try around each of the uint8 codes `nearest` [...], as uint8 [..., candidates]."""
    offsets = torch.tensor(_OFFSETS[format.scale], dtype=torch.int16, device=nearest.device)
    return _clamp_codes(nearest[..., None] + offsets, format)


def _clamp_codes(codes: Tensor, format: Format) -> Tensor:
    return codes.clamp_(0, LARGEST_SCALE_CODE[format.scale]).to(torch.uint8)


def round_matrix(
    matrix: Tensor, format: Format, global_scale: Tensor | None, searches: bool, importance: Tensor | None = None
) -> Quantized:
    """Quantizes finite floats [outputs, inputs], on their own device.

    searches: whether to search for each block's scale, instead of taking the one that its maximum gives.
    importance: FP32 [inputs], the weight of each input's error in that search.
    """
    outputs, inputs = matrix.shape
    codes = matrix.new_empty(outputs, inputs // 2, dtype=torch.uint8)
    scales = matrix.new_empty(outputs, inputs // format.block, dtype=torch.uint8)
    chunk_values = _CPU_CHUNK if matrix.is_cpu else _GPU_CHUNK
    chunk_rows = max(1, chunk_values // inputs)
    if importance is not None:
        importance = importance.repeat(min(chunk_rows, outputs)).view(-1, format.block)
    for start in range(0, outputs, chunk_rows):
        rows = slice(start, start + chunk_rows)
        blocks = matrix[rows].to(torch.float32, memory_format=torch.contiguous_format).reshape(-1, format.block)
        magnitudes = blocks.abs()
        chosen = block_scales(magnitudes.amax(1), format, global_scale)
        if searches:
            chunk_importance = None if importance is None else importance[: len(blocks)]
            chosen = _search(magnitudes, chosen, format, global_scale, chunk_importance)
        multipliers = element_multipliers(chosen, format, global_scale)
        scaled = torch.mul(blocks, multipliers[:, None], out=magnitudes)
        codes[rows].view(-1).copy_(pack_nibbles(E2M1.encode(scaled.view(-1))))
        scales[rows].view(-1).copy_(chosen)
    return Quantized(format, codes, scales, global_scale=global_scale)


def _search(
    magnitudes: Tensor, nearest: Tensor, format: Format, global_scale: Tensor | None, importance: Tensor | None
) -> Tensor:
    """The scale code with the least squared error for each block, as uint8 [blocks].

    magnitudes: FP32 [blocks, block], which is overwritten. importance: the same shape, or None.
    nearest: uint8 [blocks], the code that each block's maximum gives.

    Rounding a block once for each candidate would cost a hundred passes. Instead each value looks up a
    row of errors, one for each candidate, and one `embedding_bag` sums a block's rows.
    """
    device = magnitudes.device
    scaled = magnitudes.mul_(element_multipliers(nearest, format, global_scale)[:, None])
    if format.scale == "e4m3":  # the table has a run of levels for each scale code
        first_level = nearest[:, None].float().mul_(_LEVELS)
    else:
        first_level = scaled.new_zeros(())
    levels = torch.add(first_level, scaled, alpha=_LEVELS_PER_UNIT, out=scaled).int()
    errors = embedding_bag(levels, _error_table(format, device), mode="sum", per_sample_weights=importance)
    # This is argmin, only faster. Errors are not negative, so their bits sort as they do. The lowest bits of each
    # are replaced with its candidate's number, which the minimum then carries.
    low_bits = 2**_CANDIDATE_BITS - 1
    numbers = torch.arange(errors.shape[1], dtype=torch.int32, device=device)
    numbered_errors = errors.view(torch.int32).bitwise_and_(~low_bits).bitwise_or_(numbers)
    best = numbered_errors.amin(1).bitwise_and_(low_bits)
    return _clamp_codes(best.add_(nearest).add_(_OFFSETS[format.scale].start), format)


@functools.cache
def _error_table(format: Format, device: torch.device) -> Tensor:
    """FP32 [scale codes * levels, 16]: the squared error of a value at each level, under each candidate scale.

    Values and errors are in units of the block's nearest scale. All E8M0 scales behave alike, so one stands for all.
    """
    nearest = torch.arange(0x7F) if format.scale == "e4m3" else torch.tensor([127])
    nearest = nearest.to(device, torch.uint8)
    ratios = format.decode_scales(_candidate_scales(nearest, format)) / format.decode_scales(nearest)[:, None]
    ratios = ratios.nan_to_num(1.0, 1e9).clamp(min=1e-9)[:, None, :]
    values = ((torch.arange(_LEVELS, dtype=torch.float32, device=device) + 0.5) / _LEVELS_PER_UNIT)[:, None]
    errors = (E2M1.round(values / ratios) * ratios - values).square().flatten(0, 1)
    return torch.nn.functional.pad(errors, (0, 2**_CANDIDATE_BITS - errors.shape[1]), value=1e9)


def round_group(matrices: Sequence[Tensor], format: Format, searches: bool) -> list[Quantized]:
    """Quantizes one matrix [outputs, inputs], or gate and up with one global scale: stock vLLM reads only gate's."""
    amax = max(map(largest_magnitude, matrices))
    global_scale = global_scale_for(amax, format, searches, matrices[0].device)
    importance = _guess_input_energy(*matrices) if searches and len(matrices) == 2 else None
    return [round_matrix(matrix, format, global_scale, searches, importance) for matrix in matrices]


def _guess_input_energy(gate: Tensor, up: Tensor) -> Tensor:
    """FP32 [inputs]: a guess at each input's mean square, from the two matrices [outputs, inputs].

    A few input channels are far larger than the rest. Training leaves their columns larger in gate than in up.
    On Granite this finds half of what knowing the energies would gain. Without such columns, it is nearly flat.
    """
    ratios = (gate.float().square().sum(0) / up.float().square().sum(0)).nan_to_num(1.0)
    return (ratios / ratios.median()).nan_to_num(1.0).clamp(1, 5).square()


def round_to_fp8(matrix: Tensor) -> Quantized:
    """Floats [outputs, inputs] to the nearest E4M3 values, with a scale for each row."""
    return quantize_torch(matrix, get_format("fp8"), global_scale=None)


def round_expert(matrices: dict[str, Tensor], format: Format, searches: bool) -> dict[str, Quantized]:
    """Quantizes an expert's matrices, given by projection in the order gate (if it has one), up, down."""
    if format.name == "fp8":
        return {projection: round_to_fp8(matrix) for projection, matrix in matrices.items()}
    *gate_up, down = matrices.values()
    rounded = round_group(gate_up, format, searches) + round_group([down], format, searches)
    return dict(zip(matrices, rounded, strict=True))
