"""The MoE layer in plain PyTorch: the specification of the kernels, and the CPU path.

Both GEMMs quantize their input rows, multiply in FP32, and add their bias. The activation's result is
rounded to the model's type. A token's expert outputs are summed in FP32, in slot order.
"""

import functools

import torch
from torch import Tensor, nn

from fp4_moe_kernels.activation import Activation
from fp4_moe_kernels.formats.message import Messages, unpack_torch
from fp4_moe_kernels.formats.rows import quantize_torch
from fp4_moe_kernels.formats.spec import FORMATS, Format
from fp4_moe_kernels.formats.weights import ExpertWeights
from fp4_moe_kernels.formats.window import window_for
from fp4_moe_kernels.matrix import Matrix

_CHUNK_VALUES = 2**26  # of FP32 results held at once


def local_experts(topk_ids: Tensor, num_experts: int, expert_map: Tensor | None) -> Tensor:
    """Each id's expert on this rank, or -1."""
    ids = topk_ids.long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = expert_map[ids * known].long().masked_fill_(~known, -1)
    return ids.masked_fill((ids < 0) | (ids >= num_experts), -1)


class ReferenceLayer(nn.Module):
    """Holds the weights in four bits, and decodes one routed expert at a time."""

    name = "torch"

    def __init__(
        self, weights: ExpertWeights, activation: Activation, activations: Format, batch_invariant: bool = False
    ) -> None:
        super().__init__()
        self.activation, self.activations = activation, activations
        self.format, self.window = FORMATS[weights.format], window_for(activations)
        # BLAS sums in an order that depends on the batch. In FP64 that does not reach a 16-bit result.
        self.sum_type = torch.float64 if batch_invariant else torch.float32
        *first, down = weights.projections.values()
        scales = weights.static_scales(activations)
        self.first = Matrix(first, weights.intermediate, weights.hidden, self._encode, scales[0])
        self.second = Matrix([down], weights.hidden, weights.intermediate, self._encode, scales[1])

    def _encode(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Outputs run along the last axis, so that every step of decoding is a long vector operation."""
        codes, scales, units = self.window.fit(codes, scales, self.format)
        return codes.view(torch.int16).mT, scales.mT, units

    def _decode(self, matrix: Matrix, expert: int, bits: Tensor, values: Tensor) -> Tensor:
        """FP32 [K, N], less the row scales. `bits` and `values` are scratch memory of that shape."""
        n = values.shape[1]
        # A nibble `s e e m` becomes the FP16 `s 0 0 0 e e m 0...`, which is its value times 2^-14.
        torch.mul(matrix.codes[expert][:, None], _nibble_shifts(bits.device), out=bits.view(-1, 4, n))
        values.copy_(bits.bitwise_right_shift_(3).bitwise_and_(0x8E00 - 0x10000).view(torch.float16))
        values.view(-1, self.format.block, n).mul_(self.window.decode(matrix.scales[expert], 14)[:, None])
        if self.window.rounding is None:
            return values
        # FP32 numbers near v * 2^20 lie as far apart as E4M3 numbers near v, so this addition rounds v.
        return torch.add(values, values, alpha=2**20).sub_(values, alpha=2**20)

    def _quantized(self, x: Tensor, matrix: Matrix) -> Tensor:
        if self.activations.element is None:
            return x.float()
        return quantize_torch(x, self.activations, matrix.input_scale).dequantize()[:, : x.shape[1]]

    def _grouped_product(self, x: Tensor, matrix: Matrix, experts: Tensor) -> Tensor:
        """Each row of FP32 x against its expert, [pairs, N]. A pair without an expert gives zeros."""
        order = experts.argsort(stable=True)
        chosen, counts = experts[order].unique_consecutive(return_counts=True)
        x, sizes = x[order].to(self.sum_type), counts.tolist()
        y = x.new_zeros(len(x), matrix.row_scales.shape[1])
        scratch = [y.new_empty(x.shape[1], y.shape[1], dtype=dtype) for dtype in (torch.int16, torch.float32)]
        for expert, rows, out in zip(chosen.tolist(), x.split(sizes), y.split(sizes), strict=True):
            if expert >= 0:
                torch.mm(rows, self._decode(matrix, expert, *scratch).to(self.sum_type), out=out)
        y = y[order.argsort()].float()
        y *= matrix.row_scales[experts]
        if matrix.bias is not None:
            y += matrix.bias[experts] * (experts >= 0)[:, None]
        return y

    def hidden(self, x: Tensor | Messages, experts: Tensor) -> Tensor:
        """The first half: [tokens, H] and local experts [tokens, top_k] to [tokens * top_k, I]."""
        if isinstance(x, Messages):
            rows = unpack_torch(x.format, x.slots, self.first.input_scale, x.dtype).dequantize()
        else:
            rows = self._quantized(x, self.first)
        z = self._grouped_product(rows.repeat_interleave(experts.shape[1], dim=0), self.first, experts.flatten())
        gate, up = z.chunk(2, dim=1) if self.activation.gated else (None, z)
        return self.activation(gate, up).to(x.dtype)

    def output(self, hidden: Tensor, topk_weights: Tensor, experts: Tensor) -> Tensor:
        """The second half, in FP32."""
        y = self._grouped_product(self._quantized(hidden, self.second), self.second, experts.flatten())
        y = y.unflatten(0, experts.shape).mul_(topk_weights.where(experts >= 0, 0.0)[..., None])
        return sum(y.unbind(1), start=torch.zeros_like(y[:, 0]))

    def forward(
        self, x: Tensor | Messages, topk_weights: Tensor, topk_ids: Tensor, expert_map: Tensor | None
    ) -> Tensor:
        num_experts, width = self.first.row_scales.shape
        experts = local_experts(topk_ids, num_experts, expert_map)
        step = max(1, _CHUNK_VALUES // (experts.shape[1] * max(width, self.second.row_scales.shape[1])))
        parts = [x._replace(slots=part) for part in x.slots.split(step)] if isinstance(x, Messages) else x.split(step)
        chunks = zip(parts, topk_weights.split(step), experts.split(step), strict=True)
        return torch.cat([self.output(self.hidden(t, e), w, e).to(x.dtype) for t, w, e in chunks])


@functools.cache
def _nibble_shifts(device: torch.device) -> Tensor:
    """Multipliers that bring each of a word's four nibbles to its top."""
    return torch.tensor([[1 << 12], [1 << 8], [1 << 4], [1]], dtype=torch.int16, device=device)
