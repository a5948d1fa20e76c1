"""The MoE layer on Triton kernels.

    x, ids -> dispatch -> first GEMM, activation -> requantize -> second GEMM -> combine

Nothing waits for the host: grids use upper bounds and counts stay on the device.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fp4_moe_kernels.backends.base import Halves, Layer, local_experts
from fp4_moe_kernels.backends.gpu.schedule import Batch, LayerShape, Schedule, schedule_for
from fp4_moe_kernels.deltas import Deltas
from fp4_moe_kernels.formats.message import Messages
from fp4_moe_kernels.formats.weights import ExpertWeights
from fp4_moe_kernels.matrix import Matrix
from fp4_moe_kernels.ops.adapt import Adapt
from fp4_moe_kernels.ops.launch import aligned
from fp4_moe_kernels.ops.quantize import GemmInput
from fp4_moe_kernels.ops.route import Routing
from fp4_moe_kernels.target import launching_on


class TritonLayer(Layer):
    input_types = (torch.bfloat16, torch.float16)
    order_on_device: Tensor | None  # `column_order` for the kernel that adds deltas, unless it changes nothing

    def __init__(self, weights: ExpertWeights, shape: LayerShape) -> None:
        super().__init__()
        self.shape = shape
        self.name = shape.gemm.name
        self.num_experts = shape.num_experts
        width = shape.activated_width
        order = shape.gemm.coding(width, torch.bfloat16).order
        # Which intermediate value each column of the first GEMM's result holds.
        self.column_order = torch.arange(width, device="cpu")
        self.register_buffer("order_on_device", None, persistent=False)
        if shape.presorted and order is not None:
            self.column_order = order.columns(width)
            self.order_on_device = self.column_order.to(weights.device, torch.int32)
        row_order = self.column_order.view(-1, 8)
        if shape.activation.gated:  # gate and up rows alternate in eights
            row_order = torch.cat([row_order, row_order + width], dim=1)
        *gate_and_up, down = weights.projections.values()
        first_scale, second_scale = weights.static_scales(shape.gemm.input_format)
        encode = shape.gemm.encode
        self.first = Matrix(gate_and_up, width, shape.padded_hidden, encode, first_scale, row_order.flatten())
        self.second = Matrix([down], shape.padded_hidden, shape.padded_intermediate, encode, second_scale)

    @property
    def input_scale(self) -> Tensor | None:
        return self.first.input_scale

    def schedule(
        self, x: Tensor | Messages, topk_ids: Tensor, expert_map: Tensor | None, has_deltas: bool = False
    ) -> Schedule:
        tokens, top_k = topk_ids.shape
        num_ids = self.num_experts if expert_map is None else expert_map.shape[0]
        message = x.format if isinstance(x, Messages) else None
        return schedule_for(self.shape, Batch(tokens, top_k, num_ids, x.dtype, message, has_deltas))

    def forward(
        self,
        x: Tensor | Messages,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        deltas: Deltas | None = None,
    ) -> Tensor:
        schedule = self.schedule(x, topk_ids, expert_map, has_deltas=deltas is not None)
        return self.run(schedule, x, topk_weights, topk_ids, expert_map, deltas=deltas)

    def run(
        self,
        schedule: Schedule,
        x: Tensor | Messages,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        observe: Callable[[Tensor, Routing], object] | None = None,
        deltas: Deltas | None = None,
    ) -> Tensor:
        """`forward` on the kernels of `schedule`. `observe` is shown the first GEMM's result."""
        source = aligned(x.slots if isinstance(x, Messages) else x)
        topk_weights = aligned(topk_weights)
        expert_map = None if expert_map is None else aligned(expert_map)
        first = self.first
        second = self.second

        # Each buffer is dropped once its reader is launched, so that later ones can take its memory.
        with launching_on(source.device):
            rows, routing = schedule.dispatch(source, aligned(topk_ids), expert_map, first.input_scale)
            hidden = schedule.first(rows, first, routing, x.dtype)
            if observe is not None:
                observe(hidden, routing)
            rows = GemmInput(hidden)
            if isinstance(schedule.requantize, Adapt):
                assert deltas is not None
                rows = schedule.requantize(hidden, deltas, self.order_on_device, routing, second.input_scale)
            elif schedule.requantize is not None:
                rows = schedule.requantize(hidden, routing, second.input_scale)
            del hidden
            y = schedule.second(rows, second, routing, schedule.output_type)
            row_scales = rows.row_scales
            del rows
            return schedule.combine(y, topk_weights, routing, row_scales=row_scales, bias=second.bias)

    def halves(
        self,
        x: Tensor | Messages,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        sample: Tensor | slice,
    ) -> Halves:
        seen: list[tuple[Tensor, Routing]] = []
        schedule = self.schedule(x, topk_ids, expert_map)
        output = self.run(schedule, x, topk_weights, topk_ids, expert_map, lambda *results: seen.append(results))
        hidden, routing = seen[0]
        row_of_pair = routing.row_of_pair
        if row_of_pair is None:
            row_of_pair = torch.arange(topk_ids.numel(), device=hidden.device)
        has_expert = local_experts(topk_ids[sample], self.num_experts, expert_map) >= 0
        hidden = hidden[row_of_pair.view_as(topk_ids)[sample].where(has_expert, 0).flatten()]
        if schedule.first.tile.split > 1:  # the kernel that requantizes has yet to add the parts and activate
            hidden = self._activate(hidden.sum(1)).to(x.dtype)
        columns = self.column_order.argsort()[: self.shape.intermediate].to(hidden.device)
        return Halves(hidden[:, columns], output)

    def _activate(self, sums: Tensor) -> Tensor:
        activation = self.shape.activation
        if not activation.gated:
            return activation(None, sums)
        gate, up = sums.unflatten(1, (-1, 2, 8)).unbind(2)
        return activation(gate, up).flatten(1)
