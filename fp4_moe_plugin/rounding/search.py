"""Weights to four bits without data: nearest rounding, and a search for each block's best scale."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from fp4_moe_kernels.formats.codes import E2M1, pack_nibbles
from fp4_moe_kernels.formats.rows import Quantized, block_scales, element_multipliers
from fp4_moe_kernels.formats.spec import NVFP4_RANGE, Format, get_format

WEIGHT_FORMATS = {"nvfp4": get_format("nvfp4_static"), "mxfp4": get_format("mxfp4", "even")}

# Scale codes tried, counted from the one that the block's maximum gives. For NVFP4 this window finds what
# a full search does. Its top is twice that scale, so the largest block gets 256 and not 448.
_OFFSETS = {"e4m3": range(-4, 9), "e8m0": range(-1, 2)}
_SEARCH_RANGE = 256 * E2M1.largest
_LEVELS_PER_UNIT = 40  # of the error table; a code step is 20 to 80 levels
_LEVELS = 10 * _LEVELS_PER_UNIT  # a subnormal scale can leave values of up to 9
_CPU_CHUNK = 2**19  # values at once, so that the temporaries stay in the caches
_GPU_CHUNK = 2**26


def global_scale_for(amax: float, format: Format, searches: bool, device: torch.device) -> Tensor | None:
    """NVFP4's encode multiplier G. It and its reciprocal are normal numbers, whatever the weights."""
    if format.scale != "e4m3":
        return None
    scale = min((_SEARCH_RANGE if searches else NVFP4_RANGE) / amax, 2.0**100) if amax else 1.0
    return torch.tensor(scale, dtype=torch.float32, device=device)


def largest_size(matrix: Tensor) -> float:
    low, high = torch.aminmax(matrix)
    return max(-low.item(), high.item())


def candidate_scales(nearest: Tensor, format: Format) -> Tensor:
    """uint8 [..., candidates]."""
    offsets = torch.tensor(_OFFSETS[format.scale], dtype=torch.int16, device=nearest.device)
    return _clamp_codes(nearest[..., None] + offsets, format)


def _clamp_codes(codes: Tensor, format: Format) -> Tensor:
    return codes.clamp_(0, 0x7E if format.scale == "e4m3" else 0xFD).to(torch.uint8)


def round_matrix(
    matrix: Tensor, format: Format, global_scale: Tensor | None, searches: bool, importance: Tensor | None = None
) -> Quantized:
    """Quantize a finite [outputs, inputs], on its own device. `importance` weighs each input's error in a search."""
    rows, width = matrix.shape
    codes = matrix.new_empty(rows, width // 2, dtype=torch.uint8)
    scales = matrix.new_empty(rows, width // format.block, dtype=torch.uint8)
    step = max(1, (_CPU_CHUNK if matrix.is_cpu else _GPU_CHUNK) // width)
    weights = None if importance is None else importance.repeat(min(step, rows)).view(-1, format.block)
    for chunk, chunk_codes, chunk_scales in zip(*(t.split(step) for t in (matrix, codes, scales)), strict=True):
        blocks = chunk.to(torch.float32, memory_format=torch.contiguous_format).reshape(-1, format.block)
        sizes = blocks.abs()
        chosen = block_scales(sizes.amax(1), format, global_scale)
        if searches:
            chosen = _search(sizes, chosen, format, global_scale, None if weights is None else weights[: len(sizes)])
        scaled = torch.mul(blocks, element_multipliers(chosen, format, global_scale)[:, None], out=sizes)
        chunk_codes.view(-1).copy_(pack_nibbles(E2M1.encode(scaled.view(-1))))
        chunk_scales.view(-1).copy_(chosen)
    return Quantized(format, codes, scales, None, global_scale)


def _search(
    sizes: Tensor, nearest: Tensor, format: Format, global_scale: Tensor | None, weights: Tensor | None
) -> Tensor:
    """The candidate with the least squared error for each block. It overwrites `sizes`.

    Rounding a block once for each candidate would cost a hundred passes. Instead each value looks up a
    row of errors, one for each candidate, and one `embedding_bag` sums a block's rows.
    """
    to_level = element_multipliers(nearest, format, global_scale)[:, None]
    first_level = nearest[:, None].float().mul_(_LEVELS) if format.scale == "e4m3" else sizes.new_zeros(())
    levels = torch.add(first_level, sizes.mul_(to_level), alpha=_LEVELS_PER_UNIT, out=sizes).int()
    errors = embedding_bag(levels, _error_table(format, sizes.device), mode="sum", per_sample_weights=weights)
    # Errors are not negative, so their bits sort as they do; the lowest four carry the candidate's place.
    places = torch.arange(errors.shape[1], dtype=torch.int32, device=sizes.device)
    best = errors.view(torch.int32).bitwise_and_(-16).bitwise_or_(places).amin(1).bitwise_and_(15)
    return _clamp_codes(best.add_(nearest).add_(_OFFSETS[format.scale].start), format)


@functools.cache
def _error_table(format: Format, device: torch.device) -> Tensor:
    """[nearest scale code * level, 16 candidates], in units of that scale. All E8M0 scales behave alike."""
    nearest = torch.arange(0x7F) if format.scale == "e4m3" else torch.tensor([127])
    nearest = nearest.to(device, torch.uint8)
    ratios = format.decode_scales(candidate_scales(nearest, format)) / format.decode_scales(nearest)[:, None]
    ratios = ratios.nan_to_num(1.0, 1e9).clamp(min=1e-9)[:, None, :]
    values = ((torch.arange(_LEVELS, dtype=torch.float32, device=device) + 0.5) / _LEVELS_PER_UNIT)[:, None]
    errors = (E2M1.round(values / ratios) * ratios - values).square().flatten(0, 1)
    return torch.nn.functional.pad(errors, (0, 16 - errors.shape[1]), value=1e9)


def round_group(matrices: Sequence[Tensor], format: Format, searches: bool) -> list[Quantized]:
    """One matrix, or gate and up. Those must share a global scale, since stock vLLM reads only the gate's."""
    amax = max(map(largest_size, matrices))
    global_scale = global_scale_for(amax, format, searches, matrices[0].device)
    importance = _guess_input_energy(*matrices) if searches and len(matrices) == 2 else None
    return [round_matrix(matrix, format, global_scale, searches, importance) for matrix in matrices]


def _guess_input_energy(gate: Tensor, up: Tensor) -> Tensor:
    """A few input channels are far larger than the rest. Training leaves their columns larger in gate than in up.

    On Granite this finds half of what knowing the energies would gain. Without such columns, it is nearly flat.
    """
    ratios = (gate.float().square().sum(0) / up.float().square().sum(0)).nan_to_num(1.0)
    return (ratios / ratios.median()).nan_to_num(1.0).clamp(1, 5).square()


def round_expert(matrices: dict[str, Tensor], format: Format, searches: bool) -> dict[str, Quantized]:
    """By projection, with down last."""
    *first, down = matrices.values()
    rounded = round_group(first, format, searches) + round_group([down], format, searches)
    return dict(zip(matrices, rounded, strict=True))


def as_compressed_tensors(q: Quantized) -> dict[str, Tensor]:
    assert q.scales is not None
    if q.global_scale is None:
        return {"weight_packed": q.data, "weight_scale": q.scales}
    scales = q.scales.view(torch.float8_e4m3fn)
    return {"weight_packed": q.data, "weight_scale": scales, "weight_global_scale": q.global_scale.reshape(1)}
