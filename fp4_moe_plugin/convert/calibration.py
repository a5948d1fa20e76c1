"""Running calibration text through a model, a layer at a time.

All the text goes through as one batch. So each MoE layer is reached once, with all its inputs, and is converted there
and then from weights that are read an expert at a time.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from fp4_moe_kernels import Activation
from fp4_moe_kernels.formats.spec import NVFP4_RANGE
from fp4_moe_plugin.checkpoint.dense import DenseExperts, declared_scale_block
from fp4_moe_plugin.checkpoint.dialects.writable import ConvertedExpert
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.conventions import activation_of
from fp4_moe_plugin.errors import CheckpointError
from fp4_moe_plugin.modeling.dense_moe import Fetch, hidden_rows, project
from fp4_moe_plugin.modeling.gradients import ExpertsTrace, even_sample, trace_gradients
from fp4_moe_plugin.modeling.streaming import StreamedModel
from fp4_moe_plugin.rounding.search import largest_magnitude

ROWS_AT_ONCE = 1024  # so that the temporaries stay in a CPU's caches
_HEADROOM = 16  # over the largest input seen; E4M3 block scales have the range to spare


@dataclass(frozen=True)
class Visits:
    """What one expert saw. tokens: int64 [visits]. weights: the router's, FP32 [visits].

    hidden: [visits, intermediate], the input of its down projection.
    """

    tokens: Tensor
    weights: Tensor
    hidden: Tensor


@dataclass(frozen=True)
class LayerInputs:
    """What one MoE layer saw of the text. x: [tokens, hidden]. visits: for each expert."""

    experts: DenseExperts
    activation: Activation
    x: Tensor
    visits: list[Visits]


def run_layer(
    experts: DenseExperts, activation: Activation, x: Tensor, topk_weights: Tensor, topk_ids: Tensor
) -> tuple[Tensor, LayerInputs]:
    """`dense_moe`, which also keeps what each expert saw."""
    total = torch.zeros_like(x, dtype=torch.float32)
    all_visits = []
    for index in range(experts.layout.num_experts):
        expert = experts.read(index).to(x.device, x.dtype)
        tokens, choices = (topk_ids == index).nonzero(as_tuple=True)
        hidden = x.new_empty(len(tokens), experts.layout.intermediate)
        visits = Visits(tokens, topk_weights[tokens, choices].float(), hidden)
        for start in range(0, len(tokens), ROWS_AT_ONCE):
            part = slice(start, start + ROWS_AT_ONCE)
            hidden[part] = hidden_rows(x.index_select(0, tokens[part]), expert, activation)
            total.index_add_(0, tokens[part], project(hidden[part], expert, "down").mul_(visits.weights[part, None]))
        all_visits.append(visits)
    return total.to(x.dtype), LayerInputs(experts, activation, x, all_visits)


def calibrate(source: Checkpoint, windows: Tensor, device: torch.device, visit: Callable[[LayerInputs], None]) -> None:
    """Runs the token ids `windows`, [windows, tokens], through the model, and calls `visit` at each MoE layer."""

    def run(layer: StoredLayer, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        experts = DenseExperts(layer, declared_scale_block(source))
        y, inputs = run_layer(experts, activation_of(layer), x, topk_weights, topk_ids)
        if not y.isfinite().all():
            raise CheckpointError(f"The model gives NaN or infinity at {layer.layout.name}. Check the source model.")
        visit(inputs)
        return y

    streamed = StreamedModel(source, device)
    for slot, layer in streamed.slots:
        slot.experts = functools.partial(run, layer)
    streamed.decoder(input_ids=windows.to(device), use_cache=False)


class Gradients:
    """The gradient at each MoE layer's output, on a sample of the text. They wait in files in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: dict[str, Path] = {}

    def measure(
        self, source: Checkpoint, windows: Tensor, device: torch.device, advance: Callable[[int], None]
    ) -> None:
        """`advance` is told of each layer."""

        def reader_of(layer: StoredLayer) -> Fetch:
            return DenseExperts(layer, declared_scale_block(source)).read

        def save(trace: ExpertsTrace) -> None:
            path = self._paths.setdefault(trace.layer.layout.name, self._folder / str(len(self._paths)))
            torch.save(trace.gradient, path)
            advance(1)

        streamed = StreamedModel(source, device)
        if streamed.model.get_output_embeddings() is not None:  # or else it predicts no tokens
            trace_gradients(streamed, even_sample(windows), reader_of, save)

    def of(self, layer: str) -> Tensor | None:
        """[tokens, hidden], or None if the sample did not reach the layer."""
        return torch.load(self._paths[layer], weights_only=True) if layer in self._paths else None


def with_input_scales(rounded: Iterable[ConvertedExpert], inputs: LayerInputs) -> Iterator[ConvertedExpert]:
    """All experts get the same scales, since a token is quantized once, and a rare expert sees too few to tell."""
    gate_up_scale = _input_scale(largest_magnitude(inputs.x))
    down_scale = _input_scale(max(largest_magnitude(each.hidden) for each in inputs.visits if len(each.tokens)))
    for expert in rounded:
        scales = {projection: down_scale if projection == "down" else gate_up_scale for projection in expert.weights}
        yield replace(expert, input_scales=scales)


def _input_scale(largest: float) -> Tensor:
    return torch.tensor(NVFP4_RANGE / (_HEADROOM * max(largest, 1e-6)), dtype=torch.float32)
