"""An MoE layer on llama.cpp's CPU kernels, with the operations that llama.cpp's own `build_moe_ffn` uses.

ggml lists a tensor's sizes from the innermost outwards, the reverse of PyTorch's order.
"""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from fp4_moe_kernels import ExpertWeights, Projection
from fp4_moe_kernels.formats.codes import unpack_nibbles
from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_plugin.bench.checks import INT8_TOLERANCE, Check
from fp4_moe_plugin.bench.ggml import F32, FP4_TYPES, I32, Ggml
from fp4_moe_plugin.bench.report import LLAMA_CPP
from fp4_moe_plugin.bench.shapes import RouterOutput, Shape
from fp4_moe_plugin.bench.turns import Step

_VALUES_IN_A_RECORD = {"mxfp4": 32, "nvfp4": 64}


def ggml_records(projection: Projection, format: str) -> Tensor:
    """uint8 [records, bytes]: the scales of a record's blocks, then their codes.

    A byte holds one value from the first half of its block, and in its high nibble one from the second half.
    """
    block = FORMATS[format].block
    blocks = _VALUES_IN_A_RECORD[format] // block
    halves = unpack_nibbles(projection.codes).reshape(-1, 2, block // 2)
    codes = halves[:, 0] | (halves[:, 1] << 4)
    return torch.cat([projection.scales.reshape(-1, blocks), codes.view(-1, blocks * block // 2)], dim=1)


@dataclass(frozen=True)
class _Matrix:
    """The tensors of one projection."""

    records: int
    global_scales: int | None
    bias: int | None


@dataclass(frozen=True)
class _Graph:
    """One copy of the layer at one batch size."""

    handle: int
    x: int
    topk_weights: int
    topk_ids: int
    output: int


class LlamaCppLayers:
    """Copies of one layer, on as many threads as PyTorch has. `close` frees them."""

    def __init__(self, ggml: Ggml, shape: Shape, weights: ExpertWeights, copies: int) -> None:
        if not ggml.has_format(shape.weights):
            raise ValueError(f"this build has no {shape.weights}. Use a newer one.")
        multiple = _VALUES_IN_A_RECORD[shape.weights]
        if shape.hidden % multiple or shape.intermediate % multiple:
            raise ValueError(f"its {shape.weights} needs H and I that are multiples of {multiple}.")
        self.ggml = ggml
        self.shape = shape
        self.resources = ExitStack()
        threadpool = ggml.new_threadpool(torch.get_num_threads())
        self.resources.callback(ggml.threadpool_free, threadpool)
        self.backend = ggml.backend_cpu_init()
        self.resources.callback(ggml.backend_free, self.backend)
        ggml.backend_cpu_set_n_threads(self.backend, torch.get_num_threads())
        ggml.backend_cpu_set_threadpool(self.backend, threadpool)
        self.plain_memory = ggml.backend_cpu_buffer_type()
        usable = filter(self._takes_the_weights, ggml.repacking_buffer_types())
        self.weight_memory = next(usable, self.plain_memory)
        self.kernel = ggml.backend_buft_name(self.weight_memory).decode()
        self.layers: list[dict[str, _Matrix]] = [{} for _ in range(copies)]
        for name, projection in weights.projections.items():
            records = ggml_records(projection, shape.weights)
            for layer in self.layers:
                layer[name] = self._load(projection, records)

    def close(self) -> None:
        self.resources.close()

    def checked_steps(self, check: Check, cases: Sequence[RouterOutput]) -> list[Step]:
        # As in llama.cpp, the layers share their scratch memory, and their inputs and outputs are FP32.
        allocator = self.ggml.gallocr_new(self.plain_memory)
        self.resources.callback(self.ggml.gallocr_free, allocator)
        graphs = [self._graph(layer, len(check.x), allocator) for layer in self.layers]
        for graph in graphs:
            self.ggml.write(graph.x, check.x.float())
        self._run(graphs[0], check.routing)
        check.whole(LLAMA_CPP, self.ggml.read(graphs[0].output, check.x.shape), INT8_TOLERANCE)
        return [functools.partial(self._run, graph, case) for case in cases for graph in graphs]

    def _run(self, graph: _Graph, routing: RouterOutput) -> None:
        self.ggml.write(graph.topk_weights, routing.weights)
        self.ggml.write(graph.topk_ids, routing.ids)
        if status := self.ggml.backend_graph_compute(self.backend, graph.handle):
            raise RuntimeError(f"ggml stopped with status {status}")

    def _context(self, owner: ExitStack) -> int:
        context = self.ggml.new_context()
        owner.callback(self.ggml.free, context)
        return context

    def _allocate(self, context: int, memory: int, owner: ExitStack) -> None:
        """Give memory to the tensors of `context` that have none yet."""
        buffer = self.ggml.backend_alloc_ctx_tensors_from_buft(context, memory)
        if not buffer:
            raise MemoryError("ggml is out of memory")
        owner.callback(self.ggml.backend_buffer_free, buffer)

    def _takes_the_weights(self, memory: int) -> bool:
        """Whether ggml can multiply by such weights in this kind of memory. llama.cpp's loader asks likewise."""
        ggml = self.ggml
        shape = self.shape
        with ExitStack() as probe:
            context = self._context(probe)
            weight_type = FP4_TYPES[shape.weights]
            matrix = ggml.new_tensor_3d(context, weight_type, shape.hidden, shape.intermediate, shape.experts)
            self._allocate(context, memory, probe)
            x = ggml.new_tensor_3d(context, F32, shape.hidden, 1, 1)
            ids = ggml.new_tensor_2d(context, I32, shape.top_k, 1)
            return ggml.backend_supports_op(self.backend, ggml.mul_mat_id(context, matrix, x, ids))

    def _load(self, projection: Projection, records: Tensor) -> _Matrix:
        ggml = self.ggml
        experts, outputs, input_bytes = projection.codes.shape
        context = self._context(self.resources)

        def filled(tensor: int, memory: int, values: Tensor) -> int:
            self._allocate(context, memory, self.resources)
            ggml.write(tensor, values)
            return tensor

        tensor = ggml.new_tensor_3d(context, FP4_TYPES[self.shape.weights], 2 * input_bytes, outputs, experts)
        matrix = filled(tensor, self.weight_memory, records)
        global_scales = None
        if self.shape.weights == "nvfp4":
            tensor = ggml.new_tensor_2d(context, F32, 1, experts)
            global_scales = filled(tensor, self.plain_memory, projection.global_scales)
        bias = None
        if projection.bias is not None:
            tensor = ggml.new_tensor_2d(context, F32, outputs, experts)
            bias = filled(tensor, self.plain_memory, projection.bias.float())
        return _Matrix(matrix, global_scales, bias)

    def _graph(self, layer: dict[str, _Matrix], tokens: int, allocator: int) -> _Graph:
        ggml = self.ggml
        shape = self.shape
        context = self._context(self.resources)
        x = ggml.new_tensor_3d(context, F32, shape.hidden, 1, tokens)
        topk_weights = ggml.new_tensor_3d(context, F32, 1, shape.top_k, tokens)
        topk_ids = ggml.new_tensor_2d(context, I32, shape.top_k, tokens)
        self._allocate(context, self.plain_memory, self.resources)

        def project(name: str, rows: int) -> int:
            matrix = layer[name]
            result = ggml.mul_mat_id(context, matrix.records, rows, topk_ids)
            if matrix.global_scales is not None:
                scales = ggml.repeat_4d(context, matrix.global_scales, 1, shape.experts, tokens, 1)
                result = ggml.mul(context, result, ggml.get_rows(context, scales, topk_ids))
            if matrix.bias is not None:
                result = ggml.add_id(context, result, matrix.bias, topk_ids)
            return result

        gate = project("gate", x) if shape.gated else None
        hidden = self._activate(context, gate, project("up", x))
        weighted = ggml.mul(context, project("down", hidden), topk_weights)
        row_bytes = 4 * shape.hidden
        choices = [
            ggml.view_2d(context, weighted, shape.hidden, tokens, shape.top_k * row_bytes, choice * row_bytes)
            for choice in range(shape.top_k)
        ]
        output = functools.reduce(functools.partial(ggml.add, context), choices)
        graph = ggml.new_graph(context)
        for result in [*choices, output]:  # with the views first, the sums follow one another
            ggml.build_forward_expand(graph, result)
        if not ggml.gallocr_alloc_graph(allocator, graph):
            raise MemoryError("ggml is out of memory")
        return _Graph(graph, x, topk_weights, topk_ids, output)

    def _activate(self, context: int, gate: int | None, up: int) -> int:
        ggml = self.ggml
        activation = self.shape.function
        if self.shape.is_gpt_oss:
            return ggml.swiglu_oai(context, gate, up, activation.alpha, activation.limit)
        if activation.gated and activation.function == "silu":
            return ggml.swiglu_split(context, gate, up)
        if activation.gated and activation.function == "gelu_tanh":
            return ggml.geglu_split(context, gate, up)
        if not activation.gated and activation.function == "relu2":
            return ggml.sqr(context, ggml.relu(context, up))
        raise ValueError(f"it has no {self.shape.activation} here.")
