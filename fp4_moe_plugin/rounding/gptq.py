"""GPTQ with a search for each block's scale: each column's rounding error is made up by the columns after it."""

import torch
from torch import Tensor

from fp4_moe_kernels.formats.codes import E2M1, pack_nibbles
from fp4_moe_kernels.formats.rows import block_scales, element_multipliers
from fp4_moe_kernels.formats.spec import Format
from fp4_moe_plugin.rounding.search import candidate_scales

_REVISIONS = 2


def gptq(weights: Tensor, hessians: Tensor, format: Format, global_scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """Quantizes a batch of matrices.

    weights: floats [matrices, outputs, inputs].
    hessians: positive definite FP32 [matrices, inputs, inputs], the second moments of the inputs.
    global_scales: FP32 [matrices] for NVFP4, and None for MXFP4.

    Returns uint8 codes [matrices, outputs, inputs / 2] and uint8 scales [matrices, outputs, inputs / block].
    """
    count, outputs, inputs = weights.shape
    order = _column_order(hessians.diagonal(dim1=1, dim2=2), format.block)
    batch = torch.arange(count, device=weights.device)[:, None]
    # From here on, a matrix is [inputs, outputs], with its inputs in the order in which they are rounded.
    columns = weights.mT[batch, order].float()
    hessians = hessians[batch[..., None], order[:, :, None], order[:, None, :]]
    spread = _error_spread(hessians)
    errors = torch.empty_like(columns)
    rounded = torch.empty_like(columns)
    scales = columns.new_empty(count, inputs // format.block, outputs, dtype=torch.uint8)
    multipliers = torch.empty_like(scales, dtype=torch.float32)
    if global_scales is not None:
        global_scales = global_scales[:, None]
    for index, start in enumerate(range(0, inputs, format.block)):
        block = slice(start, start + format.block)
        # The block's weights, changed to make up for the errors of all earlier blocks.
        wanted = torch.baddbmm(columns[:, block], spread[:, block, :start], errors[:, :start], alpha=-1)
        block_spread = spread[:, block, block]
        scales[:, index] = _best_scales(wanted, block_spread, format, global_scales)
        multipliers[:, index] = element_multipliers(scales[:, index], format, global_scales)
        rounded[:, block], errors[:, block] = _round_block(wanted, block_spread, multipliers[:, index])
    for _ in range(_REVISIONS):
        _revise(rounded, columns, hessians, multipliers)
    codes = pack_nibbles(E2M1.encode(rounded)[batch, order.argsort()].mT)
    block_order = order[:, :: format.block]
    return codes.contiguous(), scales[batch, block_order.argsort()].mT.contiguous()


def _best_scales(wanted: Tensor, spread: Tensor, format: Format, global_scales: Tensor | None) -> Tensor:
    """uint8 [matrices, outputs]: the scale codes with the least loss, once the block has made up for its own errors.

    wanted: [matrices, block, outputs]. spread: [matrices, block, block]. global_scales: [matrices, 1] or None.
    """
    candidates = candidate_scales(block_scales(wanted.abs().amax(1), format, global_scales), format)
    repeated = wanted.repeat_interleave(candidates.shape[2], dim=2)
    _, errors = _round_block(repeated, spread, element_multipliers(candidates.flatten(1), format, global_scales))
    losses = errors.square_().sum(1).view(candidates.shape)
    return candidates.gather(2, losses.argmin(2, keepdim=True))[..., 0]


def _column_order(energies: Tensor, block: int) -> Tensor:
    """int64 [matrices, inputs]: the order in which to round the columns, given each one's mean square input.

    Blocks stay whole. They, and the columns in each, go by falling energy, since nothing makes up for the last ones.
    """
    blocks = energies.unflatten(1, (-1, block))
    within = blocks.argsort(dim=2, descending=True, stable=True)
    columns = within + block * torch.arange(blocks.shape[1], device=energies.device)[:, None]
    ranking = blocks.sum(2).argsort(dim=1, descending=True, stable=True)
    return columns.gather(1, ranking[..., None].expand_as(columns)).flatten(1)


def _error_spread(hessians: Tensor) -> Tensor:
    """The lower Cholesky factor of each inverse. Its column j spreads column j's error over the later columns."""
    upper = torch.linalg.cholesky(hessians.flip(1, 2)).flip(1, 2)
    identity = torch.eye(hessians.shape[1], dtype=hessians.dtype, device=hessians.device)
    return torch.linalg.solve_triangular(upper, identity, upper=True).mT.contiguous()


def _round_block(wanted: Tensor, spread: Tensor, multipliers: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds a block's columns in turn.

    wanted: [matrices, block, n]. spread: [matrices, block, block]. multipliers: [matrices, n].
    Returns E2M1 values, and errors whose squares add up to the loss. Both are FP32 in the shape of `wanted`.
    """
    steps = _steps(multipliers)
    rounded = torch.empty_like(wanted)
    errors = torch.empty_like(wanted)
    for j in range(wanted.shape[1]):
        column = torch.baddbmm(wanted[:, j : j + 1], spread[:, j : j + 1, :j], errors[:, :j], alpha=-1)[:, 0]
        rounded[:, j] = E2M1.round(column * multipliers)
        missing = column.addcmul_(rounded[:, j], steps, value=-1)  # column - rounded * steps
        torch.div(missing, spread[:, j, j, None], out=errors[:, j])
    return rounded, errors


def _revise(rounded: Tensor, columns: Tensor, hessians: Tensor, multipliers: Tensor) -> None:
    """Rounds each column again, in place, now that all the others' errors are known. No step raises the loss.

    rounded, columns: E2M1 values and the weights, [matrices, inputs, outputs].
    multipliers: [matrices, inputs / block, outputs].
    """
    steps = _steps(multipliers)
    size = columns.shape[1] // multipliers.shape[1]
    missing = columns - rounded * steps.repeat_interleave(size, dim=1)
    for index, start in enumerate(range(0, columns.shape[1], size)):
        rows = hessians[:, start : start + size]
        gradients = rows @ missing
        for j in range(start, start + size):
            shortfall = gradients[:, j - start] / hessians[:, j, j, None]
            values = E2M1.round(torch.addcmul(rounded[:, j], shortfall, multipliers[:, index]))
            change = (values - rounded[:, j]).mul_(steps[:, index])
            rounded[:, j] = values
            missing[:, j] -= change
            gradients.addcmul_(rows[:, :, j, None], change[:, None], value=-1)


def _steps(multipliers: Tensor) -> Tensor:
    """The weight that an E2M1 value of 1 stands for: 1 / multiplier, or 0 in a block whose scale is 0."""
    return multipliers.reciprocal().masked_fill_(multipliers == 0, 0.0)
