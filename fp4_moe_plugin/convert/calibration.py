"""Running calibration text through a model, a layer at a time.

All the text goes through as one batch. So each MoE layer is reached once, with all its inputs, and is converted there
and then from weights that are read an expert at a time.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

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
from fp4_moe_plugin.modeling.dense_moe import dense_moe
from fp4_moe_plugin.modeling.streaming import StreamedModel
from fp4_moe_plugin.rounding.search import largest_magnitude

_HEADROOM = 16  # over the largest input seen; E4M3 block scales have the range to spare


@dataclass(frozen=True)
class LayerInputs:
    """What one MoE layer saw of the text, and gave. x, y: [tokens, hidden]. topk_weights, topk_ids: [tokens, top_k].

    largest_hidden: the greatest magnitude among the inputs of its down projections.
    """

    experts: DenseExperts
    activation: Activation
    x: Tensor
    topk_weights: Tensor
    topk_ids: Tensor
    y: Tensor
    largest_hidden: float


def run_layer(
    experts: DenseExperts, activation: Activation, x: Tensor, topk_weights: Tensor, topk_ids: Tensor
) -> LayerInputs:
    largest = [0.0]

    def observe(hidden: Tensor) -> None:
        largest.append(largest_magnitude(hidden))

    y = dense_moe(experts.read, activation, x, topk_weights, topk_ids, observe=observe)
    return LayerInputs(experts, activation, x, topk_weights, topk_ids, y, max(largest))


def calibrate(source: Checkpoint, windows: Tensor, device: torch.device, visit: Callable[[LayerInputs], None]) -> None:
    """Runs the token ids `windows`, [windows, tokens], through the model, and calls `visit` at each MoE layer."""

    def run(layer: StoredLayer, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        experts = DenseExperts(layer, declared_scale_block(source))
        inputs = run_layer(experts, activation_of(layer), x, topk_weights, topk_ids)
        if not inputs.y.isfinite().all():
            raise CheckpointError(f"The model gives NaN or infinity at {layer.layout.name}. Check the source model.")
        visit(inputs)
        return inputs.y

    streamed = StreamedModel(source, device)
    for slot, layer in streamed.slots:
        slot.experts = functools.partial(run, layer)
    streamed.decoder(input_ids=windows.to(device), use_cache=False)


def with_input_scales(rounded: Iterable[ConvertedExpert], inputs: LayerInputs) -> Iterator[ConvertedExpert]:
    """All experts get the same scales, since a token is quantized once, and a rare expert sees too few to tell."""
    gate_up_scale = _input_scale(largest_magnitude(inputs.x))
    down_scale = _input_scale(inputs.largest_hidden)
    for expert in rounded:
        scales = {projection: down_scale if projection == "down" else gate_up_scale for projection in expert.weights}
        yield replace(expert, input_scales=scales)


def _input_scale(largest: float) -> Tensor:
    return torch.tensor(NVFP4_RANGE / (_HEADROOM * max(largest, 1e-6)), dtype=torch.float32)
