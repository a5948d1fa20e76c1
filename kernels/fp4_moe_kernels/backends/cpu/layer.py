"""The `cpu` backend: tensors in and out of the compiled layer."""

import functools
import threading

import numpy as np
import torch
from torch import Tensor

from fp4_moe_kernels.activation import Activation
from fp4_moe_kernels.backends.base import Halves, Layer
from fp4_moe_kernels.backends.cpu.activation import Curve
from fp4_moe_kernels.backends.cpu.floats import TYPE_NUMBERS
from fp4_moe_kernels.backends.cpu.kernel import Batch, Experts, run_layer
from fp4_moe_kernels.backends.cpu.memory import allocate, scratch_for
from fp4_moe_kernels.backends.cpu.product import Weights, encode_weights
from fp4_moe_kernels.backends.cpu.quantize import Quantizer
from fp4_moe_kernels.backends.cpu.team import GOVERNOR
from fp4_moe_kernels.backends.cpu.vectors import LANES
from fp4_moe_kernels.formats.codes import unpack_nibbles
from fp4_moe_kernels.formats.message import Messages, unpack_torch
from fp4_moe_kernels.formats.spec import FORMATS, Format
from fp4_moe_kernels.formats.weights import ExpertWeights
from fp4_moe_kernels.matrix import Matrix, frozen

_NO_MATRIX = np.empty((0, 0), dtype=np.float32)
_NO_VECTOR = np.empty(0, dtype=np.float32)


class CpuLayer(Layer):
    """It is always batch-invariant, and gives the same bytes on any number of threads."""

    name = "cpu"

    def __init__(self, weights: ExpertWeights, activation: Activation, activations: Format) -> None:
        super().__init__()
        self.num_experts = weights.num_experts
        self.hidden = weights.hidden
        self.intermediate = weights.intermediate
        self.curve = Curve.of(activation)
        self.quantizer = Quantizer.of(activations)
        self.every_expert = np.arange(weights.num_experts, dtype=np.int64)
        *gate_and_up, down = weights.projections.values()
        encode = functools.partial(encode_weights, FORMATS[weights.format])
        first_scale, second_scale = weights.static_scales(activations)
        self.first = Matrix(gate_and_up, weights.intermediate, weights.hidden, encode, first_scale)
        self.second = Matrix([down], weights.hidden, weights.intermediate, encode, second_scale)
        for matrix in (self.first, self.second):
            matrix.codes = frozen(_on_huge_pages(matrix.codes))
            matrix.scales = frozen(_on_huge_pages(matrix.scales))
            if matrix.bias is not None:
                matrix.bias = frozen(matrix.bias.float())

    @property
    def input_scale(self) -> Tensor | None:
        return self.first.input_scale

    def forward(
        self,
        x: Tensor | Messages,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        hidden: np.ndarray = _NO_MATRIX,
    ) -> Tensor:
        """`hidden` is as in `Batch`."""
        num_tokens, top_k = topk_ids.shape
        out = torch.empty(num_tokens, self.hidden, dtype=x.dtype, device="cpu")
        values, block_scales, row_scales = self._unpack(x) if isinstance(x, Messages) else (x, _NO_MATRIX, _NO_VECTOR)
        tokens = values.contiguous().view(torch.uint8).numpy()
        results = out.view(torch.uint8).numpy()
        weights = np.ascontiguousarray(topk_weights.numpy())
        ids = np.ascontiguousarray(topk_ids.numpy(), dtype=np.int64)
        local = self.every_expert if expert_map is None else np.ascontiguousarray(expert_map.numpy(), dtype=np.int64)

        experts = self._experts()
        is_wide = not self.quantizer.is_fp4
        scratch = scratch_for(
            threading.get_ident(), torch.get_num_threads(), self.num_experts, self.hidden, self.intermediate, is_wide
        )
        step = len(scratch.sums) // top_k
        for first in range(0, num_tokens, step):
            part = slice(first, first + step)
            batch = Batch(
                x=tokens[part],
                x_type=TYPE_NUMBERS[values.dtype],
                weights=weights[part],
                ids=ids[part],
                expert_map=local,
                out=results[part],
                model_type=TYPE_NUMBERS[x.dtype],
                block_scales=block_scales[part],
                row_scales=row_scales[part],
                hidden=hidden[first * top_k :],
            )
            GOVERNOR.run(run_layer, (experts, batch, scratch))
        return out

    def halves(
        self,
        x: Tensor | Messages,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        sample: Tensor | slice,
    ) -> Halves:
        hidden = torch.zeros(*topk_ids.shape, self.intermediate, dtype=torch.float32, device="cpu")
        output = self.forward(x, topk_weights, topk_ids, expert_map, hidden.flatten(0, 1).numpy())
        return Halves(hidden[sample].flatten(0, 1).to(x.dtype), output)

    def _experts(self) -> Experts:
        first, second = self.first, self.second
        return Experts(
            first=_weights(first),
            second=_weights(second),
            curve=self.curve,
            quantizer=self.quantizer,
            first_scale=1.0 if first.input_scale is None else first.input_scale.item(),
            second_scale=1.0 if second.input_scale is None else second.input_scale.item(),
        )

    def _unpack(self, messages: Messages) -> tuple[Tensor, np.ndarray, np.ndarray]:
        """`Batch.x`, `block_scales` and `row_scales`."""
        rows = unpack_torch(messages.format, messages.slots, self.input_scale, messages.dtype)
        format = rows.format
        if format.element is None or rows.scales is None:
            return rows.data, _NO_MATRIX, _NO_VECTOR
        elements = format.element.decode(unpack_nibbles(rows.data) if format.element.bits == 4 else rows.data)
        block_scales = format.decode_scales(rows.scales).repeat_interleave(format.block // LANES, dim=1)
        row_scales = elements.new_ones(len(elements)) if rows.row_scales is None else rows.row_scales.float()
        if rows.global_scale is not None:
            row_scales /= rows.global_scale
        return elements, block_scales.numpy(), row_scales.numpy()


def _weights(matrix: Matrix) -> Weights:
    bias = _NO_MATRIX if matrix.bias is None else matrix.bias.numpy()
    return Weights(matrix.codes.numpy(), matrix.scales.numpy(), matrix.row_scales.numpy(), bias)


def _on_huge_pages(tensor: Tensor) -> Tensor:
    return torch.from_numpy(allocate(np.uint8, *tensor.shape)).copy_(tensor)
