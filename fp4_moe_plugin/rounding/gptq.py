"""GPTQ with a search for each block's scale: each column's rounding error is made up by the columns after it."""

import torch
from torch import Tensor

from fp4_moe_kernels.formats.codes import E2M1, pack_nibbles
from fp4_moe_kernels.formats.rows import block_scales, element_multipliers
from fp4_moe_kernels.formats.spec import Format
from fp4_moe_plugin.rounding.search import candidate_scales

_REVISIONS = 2


def gptq(weights: Tensor, hessians: Tensor, format: Format, global_scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """Packed codes and scale bytes for a batch of matrices.

    weights: [matrices, outputs, inputs]. hessians: positive definite [matrices, inputs, inputs], the second
    moments of the inputs. global_scales: [matrices] for NVFP4.
    """
    count, outputs, inputs = weights.shape
    order = _column_order(hessians.diagonal(dim1=1, dim2=2), format.block)
    batch = torch.arange(count, device=weights.device)[:, None]
    columns = weights.mT[batch, order].float()
    hessians = hessians[batch[..., None], order[:, :, None], order[:, None, :]]
    spread = _error_spread(hessians)
    errors, rounded = torch.empty_like(columns), torch.empty_like(columns)
    scales = columns.new_empty(count, inputs // format.block, outputs, dtype=torch.uint8)
    multipliers = torch.empty_like(scales, dtype=torch.float32)
    outer = None if global_scales is None else global_scales[:, None]
    for index, start in enumerate(range(0, inputs, format.block)):
        block = slice(start, start + format.block)
        wanted = torch.baddbmm(columns[:, block], spread[:, block, :start], errors[:, :start], alpha=-1)
        local = spread[:, block, block]
        # Each candidate is scored after the block has made up for its own errors.
        candidates = candidate_scales(block_scales(wanted.abs().amax(1), format, outer), format).flatten(1)
        many = wanted.repeat_interleave(candidates.shape[1] // outputs, dim=2)
        _, trial = _round_block(many, local, element_multipliers(candidates, format, outer))
        best = trial.square_().sum(1).view(count, outputs, -1).argmin(2, keepdim=True)
        scales[:, index] = candidates.view(count, outputs, -1).gather(2, best)[..., 0]
        multipliers[:, index] = element_multipliers(scales[:, index], format, outer)
        rounded[:, block], errors[:, block] = _round_block(wanted, local, multipliers[:, index])
    for _ in range(_REVISIONS):
        _revise(rounded, columns, hessians, multipliers)
    codes = pack_nibbles(E2M1.encode(rounded)[batch, order.argsort()].mT)
    return codes.contiguous(), scales[batch, order[:, :: format.block].argsort()].mT.contiguous()


def _column_order(energies: Tensor, block: int) -> Tensor:
    """Whole blocks, and the columns in each, by falling energy: the last columns have none to make up for them."""
    blocks = energies.unflatten(1, (-1, block))
    within = blocks.argsort(dim=2, descending=True, stable=True)
    columns = within + block * torch.arange(blocks.shape[1], device=energies.device)[:, None]
    ranking = blocks.sum(2).argsort(dim=1, descending=True, stable=True)
    return columns.gather(1, ranking[..., None].expand_as(columns)).flatten(1)


def _error_spread(hessians: Tensor) -> Tensor:
    """The lower Cholesky factor of the inverse. Its column j spreads column j's error over the later ones."""
    upper = torch.linalg.cholesky(hessians.flip(1, 2)).flip(1, 2)
    identity = torch.eye(hessians.shape[1], dtype=hessians.dtype, device=hessians.device)
    return torch.linalg.solve_triangular(upper, identity, upper=True).mT.contiguous()


def _round_block(wanted: Tensor, spread: Tensor, multipliers: Tensor) -> tuple[Tensor, Tensor]:
    """[matrices, block, n] to E2M1 values, and to errors whose squares add up to the loss."""
    steps = _steps(multipliers)
    rounded, errors = torch.empty_like(wanted), torch.empty_like(wanted)
    for j in range(wanted.shape[1]):
        column = torch.baddbmm(wanted[:, j : j + 1], spread[:, j : j + 1, :j], errors[:, :j], alpha=-1)[:, 0]
        rounded[:, j] = E2M1.round(column * multipliers)
        torch.div(column.addcmul_(rounded[:, j], steps, value=-1), spread[:, j, j, None], out=errors[:, j])
    return rounded, errors


def _revise(rounded: Tensor, columns: Tensor, hessians: Tensor, multipliers: Tensor) -> None:
    """Round each column again, in place, now that all the others' errors are known. No step raises the loss."""
    steps, size = _steps(multipliers), columns.shape[1] // multipliers.shape[1]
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
    return multipliers.reciprocal().masked_fill_(multipliers == 0, 0.0)
