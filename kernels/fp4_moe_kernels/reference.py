"""The MoE layer in plain PyTorch: the specification of the kernels, and the CPU path.

Both GEMMs quantize their input rows, multiply in FP32, and add their bias. The activation's result is
rounded to the model's type. A token's expert outputs are summed in FP32, in slot order.
"""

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
        """Blocks run along the last axis, so that every step of decoding is a long vector operation."""
        codes, scales, units = self.window.fit(codes, scales, self.format)
        words = codes.view(torch.int16).unflatten(2, (-1, self.format.block // 4))
        return words.permute(0, 3, 1, 2).contiguous().view(torch.uint8), scales, units

    def _decode(self, matrix: Matrix, expert: int) -> Tensor:
        """FP32 [block, N, blocks]: element j of every block, times the block's scale."""
        words = matrix.codes[expert].view(torch.int16)
        shifts = torch.tensor([12, 8, 4, 0], dtype=torch.int16, device=words.device)[:, None, None]
        # A nibble `s e e m` becomes the FP16 `s 0 0 0 e e m 0...`, which is its value times 2^-14.
        bits = (words[:, None] << shifts).bitwise_right_shift_(3).bitwise_and_(0x8E00 - 0x10000)
        scales = self.window.decode(matrix.scales[expert]).mul_(2.0**14)
        values = bits.view(torch.float16).float().flatten(0, 1).mul_(scales)
        return values.to(torch.float8_e4m3fn).float() if self.window.rounding else values

    def _quantized(self, x: Tensor, matrix: Matrix) -> Tensor:
        if self.activations.element is None:
            return x.float()
        return quantize_torch(x, self.activations, matrix.input_scale).dequantize()[:, : x.shape[1]]

    def _grouped_product(self, x: Tensor, matrix: Matrix, experts: Tensor) -> Tensor:
        """Each row of FP32 x against its expert, [pairs, N]. A pair without an expert gives zeros."""
        order = experts.argsort(stable=True)
        chosen, counts = experts[order].unique_consecutive(return_counts=True)
        x = x.unflatten(1, (-1, self.format.block)).permute(2, 0, 1).to(self.sum_type)
        y = torch.zeros(len(experts), matrix.row_scales.shape[1], dtype=torch.float32, device=x.device)
        for expert, pairs in zip(chosen.tolist(), order.split(counts.tolist()), strict=True):
            if expert >= 0:
                y[pairs] = _product(x[:, pairs], self._decode(matrix, expert).to(self.sum_type)).float()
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


def _product(x: Tensor, weights: Tensor) -> Tensor:
    """[block, rows, blocks] by [block, N, blocks]."""
    return torch.addbmm(x.new_zeros(()), x, weights.mT, beta=0)
