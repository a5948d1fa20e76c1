"""GPTQ with a search for each block's scale: each rounding error is made up for by the weights that are rounded later.

For the error E of a matrix [outputs, inputs], it lowers `trace(M E H E^T)`. H is the second moment of the inputs.
M says how much errors in the outputs matter. Inside this file a matrix is [inputs, outputs].
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fp4_moe_kernels import Quantized
from fp4_moe_kernels.formats.spec import Format
from fp4_moe_plugin.rounding.grids import Grid
from fp4_moe_plugin.rounding.panels import Rounded, round_panel

_REVISIONS = 2
_ROW_GROUPS = 8  # that make up for one another's errors
_PANEL = 128  # columns whose share of all other errors is taken in one product


class _Plan(NamedTuple):
    """How one pass rounds each block of columns.

    feedback: [matrices, inputs, inputs]. A block aims at its weights, plus its rows of this times the errors so far.
    factors: lower triangular [matrices, blocks, block, block]. The loss is `|factor @ (aim - rounded)|^2`.
    """

    feedback: Tensor
    factors: Tensor

    def to(self, dtype: torch.dtype) -> "_Plan":
        return self._replace(feedback=self.feedback.to(dtype))


class Metric(NamedTuple):
    """M, as the order in which to round the rows, and how each group of them makes up for the earlier ones."""

    order: Tensor
    feedback: Tensor

    @classmethod
    def of(cls, matrices: Tensor) -> "Metric":
        """matrices: positive definite FP32 [matrices, outputs, outputs], or one for all."""
        order = _rounding_order(matrices, block=1)
        return cls(order, _first_plan(_reordered(matrices, order), _group_size(matrices.shape[1])).feedback)


def gptq(
    weights: Tensor, hessians: Tensor, format: Format, metric: Metric, dtype: torch.dtype = torch.float32
) -> list[Quantized]:
    """Quantizes each of a batch of matrices, to FP4 or to FP8.

    weights: floats [matrices, outputs, inputs]. Both sides are multiples of 16.
    hessians: H, positive definite FP32 [matrices, inputs, inputs].
    dtype: in which errors are multiplied. 16 bits will do, since only corrections come of it, and never a weight.
    """
    count, outputs, inputs = weights.shape
    batch = torch.arange(count, device=weights.device)[:, None]
    grid = Grid.of(weights, format)
    order = _rounding_order(hessians, grid.block)
    hessians = _reordered(hessians, order)
    plans = [
        _first_plan(hessians, grid.block).to(dtype),
        *[_revising_plan(hessians, grid.block).to(dtype)] * _REVISIONS,
    ]
    row_order = metric.order
    row_feedback = metric.feedback.to(dtype)
    group = _group_size(outputs)

    columns = weights[batch, row_order].mT.contiguous()[batch, order].float()
    units = grid.units[batch, row_order][:, None]
    values = torch.empty_like(columns)
    errors = torch.empty_like(columns, dtype=dtype)
    scales = columns.new_empty(count, inputs // grid.block, outputs, dtype=torch.int32)
    for start in range(0, outputs, group):
        rows = slice(start, start + group)
        aim = columns[:, :, rows] + errors[:, :, :start] @ row_feedback[:, rows, :start].mT
        values[:, :, rows], scales[:, :, rows] = _round_rows(aim / units[:, :, rows], plans, grid)
        errors[:, :, rows] = columns[:, :, rows] - values[:, :, rows] * units[:, :, rows]

    def restored(tensor: Tensor, its_order: Tensor) -> Tensor:
        return tensor[batch, its_order.argsort()].mT.contiguous()[batch, row_order.argsort()]

    matrices = zip(restored(values, order), restored(scales, order[:, :: grid.block]), strict=True)
    return [grid.encode(index, *matrix) for index, matrix in enumerate(matrices)]


def _reordered(moments: Tensor, order: Tensor) -> Tensor:
    batch = torch.arange(len(moments), device=moments.device)[:, None]
    return moments.gather(2, order[:, None].expand_as(moments))[batch, order]


def _group_size(outputs: int) -> int:
    """A multiple of 16 that divides `outputs`, and gives at least `_ROW_GROUPS` groups if any does."""
    return max(size for size in range(16, max(16, outputs // _ROW_GROUPS) + 1, 16) if outputs % size == 0)


def _rounding_order(moments: Tensor, block: int) -> Tensor:
    """int64 [matrices, width]: the order in which to round the columns, given H, or the rows, given M.

    Blocks stay whole. They, and the columns in each, go by falling energy, since nothing makes up for the last ones.
    """
    energies = moments.diagonal(dim1=1, dim2=2)
    blocks = energies.unflatten(1, (-1, block))
    within = blocks.argsort(dim=2, descending=True, stable=True)
    columns = within + block * torch.arange(blocks.shape[1], device=energies.device)[:, None]
    ranking = blocks.sum(2).argsort(dim=1, descending=True, stable=True)
    return columns.gather(1, ranking[..., None].expand_as(columns)).flatten(1)


def _lower_factor(hessians: Tensor) -> Tensor:
    """The lower triangular L for which `L^T L` is each Hessian: row j of `L @ errors` has no later column's error."""
    return torch.linalg.cholesky(hessians.flip(-2, -1), upper=True).flip(-2, -1)


def _diagonal_blocks(matrices: Tensor, block: int) -> Tensor:
    """A view [matrices, blocks, block, block]."""
    return matrices.unflatten(2, (-1, block)).unflatten(1, (-1, block)).diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)


def _feedback(couplings: Tensor, block: int) -> Tensor:
    """Each block of rows, divided by its own diagonal block, which then becomes zero."""
    inverses = torch.linalg.inv(_diagonal_blocks(couplings, block))
    feedback = (inverses @ couplings.unflatten(1, (-1, block))).flatten(1, 2)
    _diagonal_blocks(feedback, block).zero_()
    return feedback


def _first_plan(hessians: Tensor, block: int) -> _Plan:
    """Each block makes up for the earlier ones, and counts on the later ones to make up for it."""
    factor = _lower_factor(hessians)
    return _Plan(_feedback(factor, block), _diagonal_blocks(factor, block).clone())


def _revising_plan(hessians: Tensor, block: int) -> _Plan:
    """Each block makes up for all the others, as they stand."""
    return _Plan(_feedback(hessians, block), _lower_factor(_diagonal_blocks(hessians, block)))


def _round_rows(weights: Tensor, plans: list[_Plan], grid: Grid) -> Rounded:
    """weights: [matrices, inputs, some rows].

    Each plan after the first rounds a block again, with a new scale, and keeps that only where the loss falls.
    """
    count, inputs, num_rows = weights.shape
    values = weights.clone()
    errors = torch.zeros_like(weights, dtype=plans[0].feedback.dtype)
    scales = weights.new_zeros(count, inputs // grid.block, num_rows, dtype=torch.int32)
    for plan in plans:
        revises = plan is not plans[0]
        for start in range(0, inputs, _PANEL):
            panel = slice(start, start + _PANEL)
            blocks = slice(start // grid.block, panel.stop // grid.block)
            known = slice(inputs if revises else start)
            aims = weights[:, panel] + plan.feedback[:, panel, known] @ errors[:, known]
            old = Rounded(values[:, panel], scales[:, blocks])
            within = plan.feedback[:, panel, panel].float()
            new = round_panel(aims, within, plan.factors[:, blocks], grid, old, revises)
            values[:, panel], scales[:, blocks] = new
            errors[:, panel] = weights[:, panel] - new.values
    return Rounded(values, scales)
