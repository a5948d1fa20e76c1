"""One GEMM's weights for every expert, in the form that its backend reads."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fp4_moe_kernels.formats.weights import Projection

# (packed codes [experts, N, K / 2], scale bytes) -> (codes, scales, FP32 row units [experts, N])
Encoder = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]

_CHUNK_BYTES = 2**25  # of codes encoded at once, which bounds the temporaries


class Matrix(nn.Module):
    """Contiguous parameters with experts first, so that a load balancer can move experts in place.

    codes, scales: laid out by the encoder. row_scales: FP32 [experts, N], each row's unit times
    its projection's global scale. bias: [experts, N], or None. input_scale: the static G of the GEMM's
    input, or None; it belongs to no one expert, so it is a buffer.
    """

    input_scale: Tensor | None

    def __init__(
        self,
        parts: Sequence[Projection],
        rows: int,
        k: int,
        encode: Encoder,
        input_scale: Tensor | None,
        order: Tensor | None = None,
    ) -> None:
        """Stack `parts`, each filled with zeros to [rows, k], and put the stacked rows in `order`."""
        super().__init__()
        self.register_buffer("input_scale", input_scale)
        experts, true_rows, half_k = parts[0].codes.shape
        block = 2 * half_k // parts[0].scales.shape[2]

        def stack(tensors: Sequence[Tensor], width: int = 0) -> Tensor:
            """[experts, true rows] or [experts, true rows, bytes], filled up to `rows` and to `width` bytes."""
            padding = [0, rows - true_rows]
            if width:
                padding = [0, width - tensors[0].shape[2], *padding]
            stacked = torch.cat([pad(tensor, padding) for tensor in tensors], dim=1)
            return stacked if order is None else stacked.index_select(1, order.to(stacked.device))

        step = max(1, 2 * _CHUNK_BYTES // (len(parts) * rows * k))
        results: list[Tensor] = []
        for first in range(0, experts, step):
            chunk = slice(first, first + step)
            codes = stack([part.codes[chunk] for part in parts], k // 2)
            encoded = encode(codes, stack([part.scales[chunk] for part in parts], k // block))
            if not results:
                results = [tensor.new_empty(experts, *tensor.shape[1:]) for tensor in encoded]
            for result, tensor in zip(results, encoded, strict=True):
                result[chunk] = tensor
        codes, scales, row_units = results
        global_scales = stack([part.global_scales[:, None].expand(-1, true_rows) for part in parts])
        self.codes = frozen(codes)
        self.scales = frozen(scales)
        self.row_scales = frozen(row_units.mul_(global_scales))

        biases = [part.bias for part in parts if part.bias is not None]
        if biases:
            biases = [torch.zeros_like(biases[0]) if part.bias is None else part.bias for part in parts]
        self.bias = frozen(stack(biases)) if biases else None


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)
