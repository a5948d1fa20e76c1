"""The `cpu` backend: tensors in and out of the compiled layer."""

import functools
import threading
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fp4_moe_kernels.activation import Activation
from fp4_moe_kernels.backends.base import Halves, Layer
from fp4_moe_kernels.backends.cpu.activation import Curve
from fp4_moe_kernels.backends.cpu.arguments import Converted
from fp4_moe_kernels.backends.cpu.floats import TYPE_NUMBERS
from fp4_moe_kernels.backends.cpu.kernel import Batch, LayerData, run_layer
from fp4_moe_kernels.backends.cpu.memory import allocate, scratch_for
from fp4_moe_kernels.backends.cpu.product import GemmWeights, encode_weights
from fp4_moe_kernels.backends.cpu.quantize import Quantizer
from fp4_moe_kernels.backends.cpu.team import GOVERNOR
from fp4_moe_kernels.backends.cpu.vectors import LANES
from fp4_moe_kernels.deltas import Deltas
from fp4_moe_kernels.formats.message import Messages, unpack_torch
from fp4_moe_kernels.formats.spec import FORMATS, Format
from fp4_moe_kernels.formats.weights import ExpertWeights
from fp4_moe_kernels.matrix import Matrix, frozen


class _Caller(NamedTuple):
    """Each has scratch memory of its own."""

    python_thread: int
    team_size: int


class _Unpacked(NamedTuple):
    """Tokens that arrived as messages, as the fields of these names in `Batch` take them."""

    x: Tensor
    block_scales: Tensor | None = None
    row_scales: Tensor | None = None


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
        self._converted: dict[_Caller, Converted] = {}  # holds the last caller only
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
        deltas: Deltas | None = None,
        first_half: Tensor | None = None,
    ) -> Tensor:
        """first_half: what `Deltas.activated` is, for a call without deltas."""
        num_tokens, top_k = topk_ids.shape
        model_type = x.dtype
        block_scales = row_scales = None
        if isinstance(x, Messages):
            x, block_scales, row_scales = self._unpack(x)
        x = x.contiguous()
        topk_weights = topk_weights.contiguous()
        topk_ids = topk_ids.contiguous()
        expert_map = None if expert_map is None else expert_map.contiguous()
        out = torch.empty_like(x, dtype=model_type)
        batch = Batch(
            num_tokens=num_tokens,
            top_k=top_k,
            x=x.data_ptr(),
            x_type=TYPE_NUMBERS[x.dtype],
            out=out.data_ptr(),
            model_type=TYPE_NUMBERS[model_type],
            topk_weights=topk_weights.data_ptr(),
            topk_ids=topk_ids.data_ptr(),
            id_size=topk_ids.itemsize,
            expert_map=_address(expert_map),
            map_size=0 if expert_map is None else expert_map.itemsize,
            num_ids=self.num_experts if expert_map is None else len(expert_map),
            block_scales=_address(block_scales),
            row_scales=_address(row_scales),
            first_half=_address(first_half) if deltas is None else deltas.activated.data_ptr(),
            gate_up=0 if deltas is None else deltas.gate_up.data_ptr(),
        )
        caller = _Caller(threading.get_ident(), GOVERNOR.threads)
        GOVERNOR.run(run_layer, self._converted.get(caller) or self._convert_for(caller), batch)
        return out

    def halves(
        self,
        x: Tensor | Messages,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        sample: Tensor | slice,
    ) -> Halves:
        hidden = torch.zeros(*topk_ids.shape, self.intermediate, dtype=x.dtype, device="cpu")
        output = self.forward(x, topk_weights, topk_ids, expert_map, first_half=hidden)
        return Halves(hidden[sample].flatten(0, 1), output)

    def _convert_for(self, caller: _Caller) -> Converted:
        """Views of the parameters, which follow every change that is made in place, and this caller's scratch."""
        layer = LayerData(
            first=_weights(self.first),
            second=_weights(self.second),
            curve=self.curve,
            quantizer=self.quantizer,
            first_scale=_static_scale(self.first),
            second_scale=_static_scale(self.second),
        )
        scratch = scratch_for(
            python_thread=caller.python_thread,
            threads=caller.team_size,
            num_experts=self.num_experts,
            hidden=self.hidden,
            intermediate=self.intermediate,
            is_wide=not self.quantizer.is_fp4,
        )
        converted = Converted((layer, scratch))
        self._converted = {caller: converted}
        return converted

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._converted = {}  # with assign=True, the parameters are replaced
        super()._load_from_state_dict(*arguments)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has parameters of its own."""
        return super().__getstate__() | {"_converted": {}}

    def _unpack(self, messages: Messages) -> _Unpacked:
        rows = unpack_torch(messages.format, messages.slots, self.input_scale, messages.dtype)
        format = rows.format
        if format.element is None or rows.scales is None:
            return _Unpacked(rows.data)
        elements = rows.elements()
        block_scales = format.decode_scales(rows.scales).repeat_interleave(format.block // LANES, dim=1)
        row_scales = elements.new_ones(len(elements)) if rows.row_scales is None else rows.row_scales.float()
        if rows.global_scale is not None:
            row_scales /= rows.global_scale
        return _Unpacked(elements, block_scales, row_scales)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _weights(matrix: Matrix) -> GemmWeights:
    bias = np.empty((0, 0), dtype=np.float32) if matrix.bias is None else matrix.bias.numpy()
    return GemmWeights(
        codes=matrix.codes.numpy(), scales=matrix.scales.numpy(), row_scales=matrix.row_scales.numpy(), bias=bias
    )


def _static_scale(matrix: Matrix) -> np.ndarray:
    return np.ones(1, dtype=np.float32) if matrix.input_scale is None else matrix.input_scale.numpy().reshape(1)


def _on_huge_pages(tensor: Tensor) -> Tensor:
    return torch.from_numpy(allocate(np.uint8, *tensor.shape)).copy_(tensor)
