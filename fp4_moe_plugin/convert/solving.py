"""From what a layer saw of the text to its experts' GPTQ problems, and their solutions.

Channels are never reordered or rescaled. That would gain little, and the original's LoRA adapters would no longer fit.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fp4_moe_kernels import Activation, Quantized
from fp4_moe_kernels.formats.spec import FORMATS, Format
from fp4_moe_plugin.checkpoint.dense import Expert
from fp4_moe_plugin.checkpoint.dialects.writable import ConvertedExpert
from fp4_moe_plugin.convert.calibration import LayerInputs
from fp4_moe_plugin.modeling.dense_moe import ROWS_AT_ONCE, Visits, hidden_rows, project
from fp4_moe_plugin.rounding.gptq import gptq

_PRIOR_TOKENS = 1024  # an expert's own statistics outweigh the layer's once it has seen this many
_SLOPE_TOKENS = 2048  # of an expert's, that tell how errors in gate and up pass through the activation
_BATCH_VALUES = 2**22  # of the matrices and Hessians that are solved together


class Damping(NamedTuple):
    """What is added to a moment's diagonal: a share of the mean entry there, and a share of each entry's own."""

    of_mean: float
    of_own: float


# Far above the usual 0.01, since an expert sees few tokens. They were chosen on Granite, with validation text.
_GATE_UP_INPUTS = Damping(of_mean=0.1, of_own=0.15)
_GATE_UP_OUTPUTS = Damping(of_mean=0.01, of_own=0.2)
_DOWN_INPUTS = Damping(of_mean=0.2, of_own=0.1)
_OUTPUTS = Damping(of_mean=1.0, of_own=0.0)
_LINEAR_INPUTS = Damping(of_mean=0.1, of_own=0.15)


def round_with_gptq(inputs: LayerInputs, format: Format, gradient: Tensor | None = None) -> Iterator[ConvertedExpert]:
    """Each of the layer's experts in turn. They are solved a few at once.

    gradient: [tokens, hidden], at the layer's output. Without it, an error counts the same in every direction.
    """
    layout = inputs.experts.layout
    solver = _Solver(inputs, format, gradient)
    batch_size = max(1, _BATCH_VALUES // max(layout.hidden, 2 * layout.intermediate) ** 2)
    for first in range(0, layout.num_experts, batch_size):
        yield from solver.solve(range(first, min(first + batch_size, layout.num_experts)))


def round_linear_with_gptq(matrix: Tensor, x: Tensor, gradient: Tensor) -> Quantized:
    """A linear layer's matrix in FP8. x: its inputs, [tokens, inputs]. gradient: [tokens, outputs]."""
    hessian = _damped(_normalized(_moment(x)), _LINEAR_INPUTS)
    return gptq(matrix[None], hessian[None], FORMATS["fp8"], _metric_of(gradient)[None])[0]


class _Solver:
    def __init__(self, inputs: LayerInputs, format: Format, gradient: Tensor | None) -> None:
        self._inputs = inputs
        self._format = format
        self._x = inputs.x
        self._gate_up = [name for name in inputs.experts.layout.projections if name != "down"]
        self._layer_moment = _normalized(_moment(inputs.x))
        if gradient is None:
            self._output_metric = torch.eye(inputs.x.shape[1], device=inputs.x.device)
        else:
            self._output_metric = _metric_of(gradient.to(inputs.x))

    def solve(self, indices: range) -> Iterator[ConvertedExpert]:
        experts = [self._inputs.experts.read(index).to(self._x.device) for index in indices]
        visits = [self._inputs.visits[index] for index in indices]
        gate_ups = self._round_gate_up(experts, visits)
        problems = list(map(self._down_problem, experts, gate_ups, visits))
        aims, hessians = (torch.stack(part) for part in zip(*problems, strict=True))
        downs = gptq(aims, hessians, self._format, self._output_metric[None])
        for expert, gate_up, down in zip(experts, gate_ups, downs, strict=True):
            yield ConvertedExpert(gate_up | {"down": down}, expert.biases)

    def _round_gate_up(self, experts: list[Expert], visits: list[Visits]) -> list[dict[str, Quantized]]:
        """As one matrix, since they read the same input, and must get the same global scale."""
        joined = torch.stack([torch.cat([expert.matrices[name] for name in self._gate_up]) for expert in experts])
        hessians = torch.stack([self._gate_up_hessian(each) for each in visits])
        metrics = torch.stack(list(map(self._gate_up_metric, experts, visits)))
        return [_split(matrix, self._gate_up) for matrix in gptq(joined, hessians, self._format, metrics)]

    def _parts(self, visits: Visits) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """An expert's inputs, their router weights as a column, and its hidden rows, a few tokens at a time."""
        for start in range(0, len(visits.tokens), ROWS_AT_ONCE):
            part = slice(start, start + ROWS_AT_ONCE)
            x = self._x.index_select(0, visits.tokens[part])
            yield x, visits.weights[part, None].to(x.dtype), visits.hidden[part]

    def _gate_up_hessian(self, visits: Visits) -> Tensor:
        own = torch.zeros_like(self._layer_moment)
        for x, weights, _ in self._parts(visits):
            own += _moment(x * weights)
        return _damped(torch.lerp(self._layer_moment, _normalized(own), _trust(visits)), _GATE_UP_INPUTS)

    def _gate_up_metric(self, expert: Expert, visits: Visits) -> Tensor:
        """How errors in the sums of gate and up matter, once they have passed through the activation and down."""
        sample = slice(None, None, 1 + len(visits.tokens) // _SLOPE_TOKENS)
        slopes = _slopes(self._x[visits.tokens[sample]], expert, self._inputs.activation) * visits.weights[sample, None]
        down = expert.matrices["down"].to(self._x)
        through_down = (down.T @ (self._output_metric.to(down) @ down)).float()
        copies = len(self._gate_up)
        own = _normalized(_moment(slopes.to(self._x)) * through_down.repeat(copies, copies))
        return _damped(torch.lerp(torch.eye(len(own), device=own.device), own, _trust(visits)), _GATE_UP_OUTPUTS)

    def _down_problem(self, expert: Expert, gate_up: dict[str, Quantized], visits: Visits) -> tuple[Tensor, Tensor]:
        """The weights to aim at, and their Hessian. Down gets the rounded gate and up's rows, and makes up for them."""
        rounded = Expert({name: matrix.dequantize().to(self._x) for name, matrix in gate_up.items()}, expert.biases)
        identity = torch.eye(visits.hidden.shape[1], device=self._x.device)
        own = torch.zeros_like(identity)
        with_missing = torch.zeros_like(identity)
        for x, weights, hidden in self._parts(visits):
            seen = hidden_rows(x, rounded, self._inputs.activation)
            weighted = seen * weights
            own += _moment(weighted)
            with_missing += weighted.T @ ((hidden - seen) * weights)
        share = _trust(visits) / own.diagonal().mean().clamp(min=1e-30)
        hessian = _damped((1 - _trust(visits)) * identity + share * own, _DOWN_INPUTS)
        down = expert.matrices["down"].float()
        mixing = torch.cholesky_solve(share * with_missing, torch.linalg.cholesky(hessian))
        return torch.addmm(down, down, mixing.T), hessian


def _slopes(x: Tensor, expert: Expert, activation: Activation) -> Tensor:
    """FP32 [tokens, rows of gate and up]: how fast each sum changes its own channel of the activation's result."""
    sums = {name: project(x, expert, name).requires_grad_() for name in expert.matrices if name != "down"}
    with torch.enable_grad():
        total = activation(sums.get("gate"), sums["up"]).sum()
    return torch.cat(torch.autograd.grad(total, list(sums.values())), dim=1)


def _split(matrix: Quantized, names: list[str]) -> dict[str, Quantized]:
    """Equal shares of its rows."""

    def share(tensor: Tensor | None, index: int) -> Tensor | None:
        return None if tensor is None else tensor.chunk(len(names))[index]

    return {
        name: replace(matrix, data=data, scales=share(matrix.scales, index), row_scales=share(matrix.row_scales, index))
        for index, (name, data) in enumerate(zip(names, matrix.data.chunk(len(names)), strict=True))
    }


def _metric_of(gradient: Tensor) -> Tensor:
    """How much errors in a layer's outputs matter, from the gradient there. No few tokens may drown the rest."""
    evened = gradient * gradient.float().norm(dim=1, keepdim=True).clamp(min=1e-30).rsqrt()
    return _damped(_normalized(_moment(evened.nan_to_num().to(gradient))), _OUTPUTS)


def _trust(visits: Visits) -> float:
    """The weight of an expert's own statistics against a prior, so that one with few tokens or none does well."""
    return len(visits.tokens) / (len(visits.tokens) + _PRIOR_TOKENS)


def _moment(rows: Tensor) -> Tensor:
    """FP32 [width, width], from [tokens, width]."""
    return (rows.T @ rows).float()


def _normalized(moment: Tensor) -> Tensor:
    """Its diagonal averages 1, unless all is 0."""
    return moment / moment.diagonal().mean().clamp(min=1e-30)


def _damped(moment: Tensor, damping: Damping) -> Tensor:
    """In place. Sums that were rounded to 16 bits can leave a moment a little short of positive, which this covers."""
    diagonal = moment.diagonal()
    diagonal.add_(diagonal * damping.of_own + damping.of_mean)
    return moment
