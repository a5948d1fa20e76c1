"""The MoE layer on Triton kernels.

    x, ids -> dispatch -> first GEMM, activation -> requantize -> second GEMM -> combine

Nothing waits for the host: grids use upper bounds and counts stay on the device.
"""

import torch
from torch import Tensor

from fp4_moe_kernels.backends.base import Halves, Layer, local_experts
from fp4_moe_kernels.backends.gpu.schedule import LayerShape, schedule_for
from fp4_moe_kernels.formats.message import Messages
from fp4_moe_kernels.formats.weights import ExpertWeights
from fp4_moe_kernels.gemm.hopper_unpack import k_order
from fp4_moe_kernels.matrix import Matrix
from fp4_moe_kernels.ops.launch import aligned
from fp4_moe_kernels.ops.route import Routing
from fp4_moe_kernels.target import launching_on


class TritonLayer(Layer):
    input_types = (torch.bfloat16, torch.float16)

    def __init__(self, weights: ExpertWeights, shape: LayerShape) -> None:
        super().__init__()
        self.shape = shape
        self.name = shape.gemm.name
        self.num_experts = shape.num_experts
        width, run = shape.activated_width, shape.gemm.coding(0, torch.bfloat16).run
        # Which intermediate value each column of the first GEMM's result holds.
        self.column_order = k_order(width, run) if shape.presorted and run else torch.arange(width, device="cpu")
        rows = self.column_order.view(-1, 8)
        order = torch.cat([rows, rows + width], dim=1) if shape.activation.gated else rows
        *first, down = weights.projections.values()
        encode, scales = shape.gemm.encode, weights.static_scales(shape.gemm.activations)
        self.first = Matrix(first, width, shape.padded_hidden, encode, scales[0], order.flatten())
        self.second = Matrix([down], shape.padded_hidden, shape.padded_intermediate, encode, scales[1])

    @property
    def input_scale(self) -> Tensor | None:
        return self.first.input_scale

    def forward(
        self,
        x: Tensor | Messages,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        trace: list[tuple[Tensor, Routing]] | None = None,
    ) -> Tensor:
        """With `trace`, the first GEMM's result is kept there for checking."""
        tokens, top_k = topk_ids.shape
        num_ids = self.shape.num_experts if expert_map is None else expert_map.shape[0]
        source, message = (x.slots, x.format) if isinstance(x, Messages) else (x, None)
        schedule = schedule_for(self.shape, tokens, top_k, num_ids, x.dtype, message)
        source, topk_weights, topk_ids = aligned(source), aligned(topk_weights), aligned(topk_ids)
        expert_map = None if expert_map is None else aligned(expert_map)
        first, second = self.first, self.second

        # Each buffer is dropped once its reader is launched, so that later ones can take its memory.
        with launching_on(source.device):
            operand, routing = schedule.dispatch(source, topk_ids, expert_map, first.input_scale)
            rows = schedule.first(operand, first, routing, x.dtype)
            if trace is not None:
                trace.append((rows, routing))
            operand = rows, None, None
            if schedule.requantize is not None:
                operand = schedule.requantize(rows, routing, second.input_scale)
            del rows
            rows, row_scales = schedule.second(operand, second, routing, schedule.output_type), operand[2]
            del operand
            return schedule.combine(rows, row_scales, second.bias, topk_weights, routing)

    def halves(
        self,
        x: Tensor | Messages,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        sample: Tensor | slice,
    ) -> Halves:
        trace: list[tuple[Tensor, Routing]] = []
        output = self.forward(x, topk_weights, topk_ids, expert_map, trace)
        ((rows, routing),) = trace
        if routing.row_of_pair is None or routing.tiles is None:
            row_of_pair = torch.arange(topk_ids.numel(), device=rows.device)
        else:
            row_of_pair = routing.row_of_pair
        has_expert = local_experts(topk_ids[sample], self.num_experts, expert_map).flatten() >= 0
        rows = rows[row_of_pair.view_as(topk_ids)[sample].flatten() * has_expert]
        if rows.ndim == 3:  # K was split, and the kernel that requantizes has yet to add and activate
            activation, sums = self.shape.activation, rows.sum(1)
            gate, up = sums.unflatten(1, (-1, 2, 8)).unbind(2) if activation.gated else (None, sums)
            rows = activation(gate, up).flatten(1).to(x.dtype)
        columns = self.column_order.argsort()[: self.shape.intermediate].to(rows.device)
        return Halves(rows[:, columns], output)
