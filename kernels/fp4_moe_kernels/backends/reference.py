"""The MoE layer in plain PyTorch: the specification of the kernels.

Both GEMMs quantize their input rows, multiply in FP32, and add their bias. The activation's result is
rounded to the model's type. A token's expert outputs are summed in FP32, in the order of its ids.

It is naive on purpose. It keeps the weights as the checkpoint has them, so a fault in a backend's own encoding
cannot hide by being here too.
"""

import torch
from torch import Tensor, nn

from fp4_moe_kernels.activation import Activation
from fp4_moe_kernels.backends.base import Halves, Layer, local_experts
from fp4_moe_kernels.deltas import Deltas
from fp4_moe_kernels.formats.codes import E2M1, E4M3, unpack_nibbles
from fp4_moe_kernels.formats.message import Messages, unpack_torch
from fp4_moe_kernels.formats.rows import quantize_torch
from fp4_moe_kernels.formats.spec import FORMATS, Format
from fp4_moe_kernels.formats.weights import ExpertWeights, Projection

_CHUNK_VALUES = 2**26  # of FP32 results held at once
_LARGEST_FP8_SCALE = 72.0  # the largest E4M3 number that, times the largest code, does not round past E4M3's range


class Linear(nn.Module):
    """One projection of every expert. With `rounds_to_fp8`, each code times its block scale is rounded to E4M3."""

    def __init__(self, projection: Projection, format: Format, rounds_to_fp8: bool, sum_type: torch.dtype) -> None:
        super().__init__()
        self.format = format
        self.rounds_to_fp8 = rounds_to_fp8
        self.sum_type = sum_type
        self.codes = _own_copy(projection.codes)
        self.scales = _own_copy(projection.scales)
        self.global_scales = _own_copy(projection.global_scales)
        self.bias = None if projection.bias is None else _own_copy(projection.bias)

    def decode(self, expert: int) -> Tensor:
        """FP32 [outputs, inputs], without the global scale."""
        codes = E2M1.decode(unpack_nibbles(self.codes[expert])).unflatten(1, (-1, self.format.block))
        scales = self.format.decode_scales(self.scales[expert])[:, :, None]
        if not self.rounds_to_fp8:
            return codes.mul_(scales).flatten(1)
        # A row is rounded in units of the least power of two that brings all its scales into range.
        excess = scales.amax(1, keepdim=True).double() / _LARGEST_FP8_SCALE
        unit = excess.log2().ceil().clamp(min=-126).exp2().float()
        return E4M3.round(codes.mul_(scales / unit)).mul_(unit).flatten(1)

    def forward(self, x: Tensor, experts: Tensor) -> Tensor:
        """Each row of FP32 x [pairs, inputs] against its expert, as [pairs, outputs]. Expert -1 gives zeros."""
        y = x.new_zeros(len(x), self.codes.shape[1])
        for expert in experts[experts >= 0].unique().tolist():
            rows = (experts == expert).nonzero().flatten()
            sums = x[rows].to(self.sum_type) @ self.decode(expert).to(self.sum_type).T
            result = sums.float() * self.global_scales[expert]
            y[rows] = result if self.bias is None else result + self.bias[expert]
        return y


class ReferenceLayer(Layer):
    """Holds the weights in four bits, and decodes one routed expert at a time."""

    name = "torch"
    first_scale: Tensor | None
    second_scale: Tensor | None

    def __init__(
        self, weights: ExpertWeights, activation: Activation, activations: Format, batch_invariant: bool = False
    ) -> None:
        super().__init__()
        self.activation = activation
        self.activations = activations
        self.num_experts = weights.num_experts
        self.widest = max(2 * weights.intermediate, weights.hidden)
        # BLAS sums in an order that depends on the batch. In FP64 that does not reach a 16-bit result.
        sum_type = torch.float64 if batch_invariant else torch.float32

        def linear(projection: Projection) -> Linear:
            return Linear(
                projection, FORMATS[weights.format], rounds_to_fp8=activations.name == "fp8", sum_type=sum_type
            )

        self.gate = None if weights.gate is None else linear(weights.gate)
        self.up = linear(weights.up)
        self.down = linear(weights.down)
        first_scale, second_scale = weights.static_scales(activations)
        self.register_buffer("first_scale", first_scale)
        self.register_buffer("second_scale", second_scale)

    @property
    def input_scale(self) -> Tensor | None:
        return self.first_scale

    def _quantized(self, x: Tensor, global_scale: Tensor | None) -> Tensor:
        """FP32, shaped like x: what is left of its values in the activations' format."""
        if self.activations.element is None:
            return x.float()
        return quantize_torch(x, self.activations, global_scale).dequantize()[:, : x.shape[1]]

    def hidden(self, x: Tensor | Messages, experts: Tensor, deltas: Deltas | None = None) -> Tensor:
        """The first half: [tokens, hidden] and local experts [tokens, top_k] to [tokens * top_k, intermediate]."""
        if isinstance(x, Messages):
            rows = unpack_torch(x.format, x.slots, self.first_scale, x.dtype).dequantize()
        else:
            rows = self._quantized(x, self.first_scale)
        rows = rows.repeat_interleave(experts.shape[1], dim=0)
        gate = None if self.gate is None else self.gate(rows, experts.flatten())
        up = self.up(rows, experts.flatten())
        if deltas is not None:
            gate_up = deltas.gate_up.flatten(0, 1)
            intermediate = up.shape[1]
            gate = None if gate is None else gate + gate_up[:, :intermediate]
            up = up + gate_up[:, -intermediate:]
        return self.activation(gate, up).to(x.dtype)

    def output(self, hidden: Tensor, topk_weights: Tensor, experts: Tensor) -> Tensor:
        """The second half: the first's result to FP32 [tokens, hidden]."""
        y = self.down(self._quantized(hidden, self.second_scale), experts.flatten())
        y = y.unflatten(0, experts.shape) * topk_weights.where(experts >= 0, 0.0)[..., None]
        return sum(y.unbind(1), start=torch.zeros_like(y[:, 0]))

    def forward(
        self,
        x: Tensor | Messages,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        deltas: Deltas | None = None,
    ) -> Tensor:
        experts = local_experts(topk_ids, self.num_experts, expert_map)
        step = max(1, _CHUNK_VALUES // (experts.shape[1] * self.widest))
        results = []
        for first in range(0, len(experts), step):
            part = slice(first, first + step)
            tokens = x._replace(slots=x.slots[part]) if isinstance(x, Messages) else x[part]
            hidden = self.hidden(tokens, experts[part], None if deltas is None else deltas.of_tokens(part))
            if deltas is not None:
                deltas.activated[part] = hidden.unflatten(0, experts[part].shape)
            results.append(self.output(hidden, topk_weights[part], experts[part]).to(x.dtype))
        return torch.cat(results)

    def halves(
        self,
        x: Tensor | Messages,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        sample: Tensor | slice,
    ) -> Halves:
        experts = local_experts(topk_ids, self.num_experts, expert_map)
        hidden = self.hidden(x, experts)
        output = self.output(hidden, topk_weights, experts).to(x.dtype)
        return Halves(hidden.unflatten(0, experts.shape)[sample].flatten(0, 1), output)


def _own_copy(tensor: Tensor) -> nn.Parameter:
    """A reload or a load balancer writes to parameters, which must not reach the caller's tensors."""
    return nn.Parameter(tensor.clone(memory_format=torch.contiguous_format), requires_grad=False)
