"""From what a layer saw of the text to its experts' GPTQ problems, and their solutions.

All the gates and ups are rounded first. Then each down in turn makes up for what the layer's output still lacks,
whichever expert caused that, since experts that share tokens have related inputs.

Channels are never reordered or rescaled. That would gain little, and the original's LoRA adapters would no longer fit.
"""

from dataclasses import replace

import torch
from torch import Tensor

from fp4_moe_kernels import Activation, Quantized
from fp4_moe_kernels.formats.spec import FORMATS, Format
from fp4_moe_plugin.checkpoint.dense import Expert
from fp4_moe_plugin.checkpoint.dialects.writable import ConvertedExpert
from fp4_moe_plugin.convert import moments
from fp4_moe_plugin.convert.calibration import LayerInputs
from fp4_moe_plugin.convert.moments import damped, moment, normalized, output_moment, trust
from fp4_moe_plugin.modeling.dense_moe import Visits, hidden_rows, project, visits_of
from fp4_moe_plugin.rounding.gptq import Metric, gptq

_SLOPE_TOKENS = 1280  # of an expert's, that tell how errors in gate and up pass through the activation
_BATCH_VALUES = 2**22  # of the matrices and Hessians that are solved together
_LARGEST_CORRECTION = 0.1  # of down's norm: about what rounding to FP4 changes
_LOUDEST = 8  # times the median token's output. Attention sinks have thousands of times, and count as this


def round_with_gptq(inputs: LayerInputs, format: Format, gradient: Tensor | None = None) -> list[ConvertedExpert]:
    """All the layer's experts.

    gradient: [tokens, hidden], at the layer's output. Without it, an error counts the same in every direction.
    """
    layout = inputs.experts.layout
    x = inputs.x
    outputs = torch.eye(x.shape[1], device=x.device) if gradient is None else output_moment(gradient.to(x))
    numbers = range(layout.num_experts)
    visits = [visits_of(number, inputs.topk_weights, inputs.topk_ids, least_parts=2) for number in numbers]
    first = _GateUpSolver(inputs, format, outputs)
    second = _DownSolver(inputs, format, outputs)

    gate_ups = []
    hidden: list[list[Tensor]] = []  # by expert and part of its visits
    batch_size = max(1, _BATCH_VALUES // max(layout.hidden, 2 * layout.intermediate) ** 2)
    for start in numbers[::batch_size]:
        batch = slice(start, start + batch_size)
        experts = [inputs.experts.read(number).to(x.device) for number in numbers[batch]]
        gate_ups += first.solve(experts, visits[batch])
        hidden += map(second.enter, experts, gate_ups[batch], visits[batch])
    converted = {}
    # Little makes up for the last ones, so they should be those that count least.
    for number in sorted(numbers, key=lambda number: -sum(weights.square().sum() for _, weights in visits[number])):
        expert = inputs.experts.read(number).to(x.device)
        down = second.solve(expert.matrices["down"], hidden[number], visits[number])
        converted[number] = ConvertedExpert(gate_ups[number] | {"down": down}, expert.biases)
    return [converted[number] for number in numbers]


def round_linear_with_gptq(matrix: Tensor, x: Tensor, gradient: Tensor) -> Quantized:
    """A linear layer's matrix in FP8. x: its inputs, [tokens, inputs]. gradient: [tokens, outputs]."""
    hessian = damped(normalized(moment(x)), moments.INPUTS)
    return gptq(matrix[None], hessian[None], FORMATS["fp8"], Metric.of(output_moment(gradient)[None]))[0]


class _GateUpSolver:
    """Gate and up are one matrix here, since they read the same input, and must get the same global scale."""

    def __init__(self, inputs: LayerInputs, format: Format, outputs: Tensor) -> None:
        self._x = inputs.x
        self._activation = inputs.activation
        self._format = format
        self._names = [name for name in inputs.experts.layout.projections if name != "down"]
        self._layer_moment = normalized(moment(inputs.x))
        self._outputs = outputs.to(inputs.x)

    def solve(self, experts: list[Expert], visits: list[list[Visits]]) -> list[dict[str, Quantized]]:
        joined = torch.stack([torch.cat([expert.matrices[name] for name in self._names]) for expert in experts])
        hessians = torch.stack(list(map(self._hessian, visits)))
        metric = Metric.of(torch.stack(list(map(self._sums_moment, experts, visits))))
        return [_split(matrix, self._names) for matrix in gptq(joined, hessians, self._format, metric, self._x.dtype)]

    def _hessian(self, visits: list[Visits]) -> Tensor:
        own = moment(*(self._x.index_select(0, tokens).mul_(weights.to(self._x)) for tokens, weights in visits))
        return damped(torch.lerp(self._layer_moment, normalized(own), trust(_count(visits))), moments.INPUTS)

    def _sums_moment(self, expert: Expert, visits: list[Visits]) -> Tensor:
        """How errors in the sums of gate and up matter, once they have passed through the activation and down."""
        count = _count(visits)
        sample = torch.linspace(0, count - 1, min(count, _SLOPE_TOKENS), device=self._x.device).long()
        tokens, weights = (torch.cat(parts)[sample] for parts in zip(*visits, strict=True))
        slopes = _slopes(self._x[tokens], expert, self._activation) * weights
        down = expert.matrices["down"].to(self._x)
        through_down = (down.T @ (self._outputs @ down)).float()
        copies = len(self._names)
        own = normalized(moment(slopes.to(self._x)) * through_down.repeat(copies, copies))
        identity = torch.eye(len(own), device=own.device)
        return damped(torch.lerp(identity, own, trust(count)), moments.GATE_UP_OUTPUTS)


class _DownSolver:
    """Keeps what the layer's output lacks for each token. All experts must `enter` before any is solved."""

    def __init__(self, inputs: LayerInputs, format: Format, outputs: Tensor) -> None:
        self._x = inputs.x
        self._activation = inputs.activation
        self._format = format
        self._metric = Metric.of(outputs[None])
        self._missing = inputs.y.clone()
        sizes = inputs.y.norm(dim=1, keepdim=True, dtype=torch.float32)
        self._muting = (_LOUDEST * sizes.median() / sizes).nan_to_num(1.0).clamp(max=1.0).to(inputs.y)

    def enter(self, expert: Expert, gate_up: dict[str, Quantized], visits: list[Visits]) -> list[Tensor]:
        """Counts the expert in, with its rounded gate and up.

        Returns down's inputs times the router's weights, for each part of its visits.
        """
        matrices = expert.matrices | {name: matrix.dequantize() for name, matrix in gate_up.items()}
        expert = Expert(matrices, expert.biases).to(self._x.device, self._x.dtype)
        weighted = []
        for tokens, weights in visits:
            hidden = hidden_rows(self._x.index_select(0, tokens), expert, self._activation)
            self._missing.index_add_(0, tokens, project(hidden, expert, "down").mul_(-weights).to(self._missing))
            weighted.append(hidden.mul_(weights.to(hidden)))
        return weighted

    def solve(self, down: Tensor, hidden: list[Tensor], visits: list[Visits]) -> Quantized:
        down = down.float()
        identity = torch.eye(down.shape[1], device=down.device)
        muted = [rows * self._muting[tokens] for rows, (tokens, _) in zip(hidden, visits, strict=True)]
        own = moment(*muted)
        with_missing = down.new_zeros(2, *down.T.shape)  # on each half of the text
        for index, (rows, (tokens, _)) in enumerate(zip(muted, visits, strict=True)):
            half = 2 * index // len(visits)
            with_missing[half] += (rows * self._muting[tokens]).T @ self._missing.index_select(0, tokens)
        own_share = trust(_count(visits))
        scale = own_share / own.diagonal().mean().clamp(min=1e-30)
        hessian = damped((1 - own_share) * identity + scale * own, moments.DOWN_INPUTS)
        correction = _correction(hessian, (scale * with_missing).to(self._x))
        # An expert that is quiet on this text would need a huge one to mend the others, and may be loud on other text.
        aim = down + correction * (_LARGEST_CORRECTION * down.norm() / correction.norm().clamp(min=1e-30)).clamp(max=1)
        (rounded,) = gptq(aim[None], hessian[None], self._format, self._metric, self._x.dtype)

        change = (down - rounded.dequantize()).to(self._x).T
        for rows, (tokens, _) in zip(hidden, visits, strict=True):
            self._missing.index_add_(0, tokens, rows @ change)
        return rounded


def _correction(hessian: Tensor, with_missing: Tensor) -> Tensor:
    """[outputs, inputs]: the least-squares change to a matrix, shrunk by how much of it would hold on other text.

    with_missing: [2, inputs, outputs], the products of its inputs with what is missing, on each half of the text.
    What is only chance in one half has nothing in common with the other.
    """
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
    first, second = (inverse.to(with_missing) @ with_missing).float()
    whole = first + second
    in_common = 4 * (first * with_missing[1]).sum()
    share = in_common / (whole * with_missing.sum(0)).sum().clamp(min=1e-30)
    return share.clamp(0, 1) * whole.T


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


def _count(visits: list[Visits]) -> int:
    return sum(len(tokens) for tokens, _ in visits)
