"""Converting with calibration text, a layer at a time.

All the text goes through the model as one batch. So each MoE layer is reached once, with all its inputs,
and is converted there and then from weights that are read an expert at a time.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fp4_moe_kernels import Activation, Quantized
from fp4_moe_kernels.formats.spec import NVFP4_RANGE, Format
from fp4_moe_plugin.checkpoint.dense import DenseExperts, Expert, declared_scale_block
from fp4_moe_plugin.checkpoint.dialects.writable import ConvertedExpert
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.conventions import activation_of
from fp4_moe_plugin.convert.rounded import RoundedExpert
from fp4_moe_plugin.errors import CheckpointError
from fp4_moe_plugin.modeling.dense_moe import dense_moe, hidden_rows
from fp4_moe_plugin.modeling.hf_model import load_without_experts
from fp4_moe_plugin.modeling.wide_products import WideProducts
from fp4_moe_plugin.rounding.gptq import gptq
from fp4_moe_plugin.rounding.search import global_scale_for, largest_magnitude

_HEADROOM = 16  # over the largest input seen; E4M3 block scales have the range to spare
_PRIOR_TOKENS = 1024  # an expert's own statistics outweigh the layer's once it has seen this many
# Of the mean diagonal. On Granite, 0.5 in place of the usual 0.01 costs 1% more error on text like the calibration's,
# and saves 15% on code and 7% on maths.
_DAMPING = 0.5
_BATCH_VALUES = 2**23  # of the matrices and Hessians that are solved together


@dataclass(frozen=True)
class LayerInputs:
    """What one MoE layer saw of the text.

    x: [tokens, hidden], in the model's type. topk_weights: FP32 [tokens, top_k]. topk_ids: integers [tokens, top_k].
    largest_input, largest_down_input: the largest magnitude that reached gate and up, and that reached down.
    """

    experts: DenseExperts
    activation: Activation
    x: Tensor
    topk_weights: Tensor
    topk_ids: Tensor
    largest_input: float
    largest_down_input: float


def calibrate(source: Checkpoint, windows: Tensor, device: torch.device, visit: Callable[[LayerInputs], None]) -> None:
    """Runs the token ids `windows`, [windows, tokens], through the model, and calls `visit` at each MoE layer."""
    model, slots = load_without_experts(source)

    def run(experts: DenseExperts, activation: Activation, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        down_inputs = [0.0]

        def observe(hidden: Tensor) -> None:
            down_inputs.append(largest_magnitude(hidden))

        y = dense_moe(experts.read, activation, x, topk_weights, topk_ids, observe)
        if not y.isfinite().all():
            raise CheckpointError(f"The model gives NaN or infinity at {experts.layout.name}. Check the source model.")
        inputs = LayerInputs(
            experts=experts,
            activation=activation,
            x=x,
            topk_weights=topk_weights.float(),
            topk_ids=topk_ids,
            largest_input=largest_magnitude(x),
            largest_down_input=max(down_inputs),
        )
        visit(inputs)
        return y

    for slot, layer in slots:
        activation = activation_of(layer)
        slot.experts = functools.partial(run, DenseExperts(layer, declared_scale_block(source)), activation)
    decoder = model.get_decoder()
    if decoder is not model:  # a multimodal model nests its text model once more
        decoder = decoder.get_decoder()
    _stream_layers(decoder, device)
    with WideProducts():
        decoder(input_ids=windows.to(device), use_cache=False)


def _stream_layers(decoder: Any, device: torch.device) -> None:
    """Arranges that each layer is on the device only while it runs, and is dropped after."""

    def bring_in(layer: nn.Module, _inputs: object) -> None:
        layer.to(device)

    def drop(layer: nn.Module, _inputs: object, _output: object) -> None:
        layer.to("meta")

    for child in decoder.children():
        if not isinstance(child, nn.ModuleList):
            child.to(device)
            continue
        for layer in child:
            layer.register_forward_pre_hook(bring_in)
            layer.register_forward_hook(drop)


def with_input_scales(rounded: Iterable[RoundedExpert], inputs: LayerInputs) -> Iterator[RoundedExpert]:
    """All experts get the same scales, since a token is quantized once, and a rare expert sees too few to tell."""
    gate_up_scale = _input_scale(inputs.largest_input)
    down_scale = _input_scale(inputs.largest_down_input)
    for original, converted in rounded:
        scales = {projection: down_scale if projection == "down" else gate_up_scale for projection in original}
        yield RoundedExpert(original, replace(converted, input_scales=scales))


def _input_scale(largest: float) -> Tensor:
    return torch.tensor(NVFP4_RANGE / (_HEADROOM * max(largest, 1e-6)), dtype=torch.float32)


def round_with_gptq(inputs: LayerInputs, format: Format) -> Iterator[RoundedExpert]:
    """Each of the layer's experts in turn. They are solved a few at once."""
    layout = inputs.experts.layout
    device = inputs.x.device
    layer_moment = _second_moment(inputs.x, torch.ones(len(inputs.x), device=device))
    identity = torch.eye(layout.intermediate, device=device)
    batch_size = max(1, _BATCH_VALUES // max(layout.hidden, 2 * layout.intermediate) ** 2)
    gate_up = [projection for projection in layout.projections if projection != "down"]
    for first in range(0, layout.num_experts, batch_size):
        batch = []
        gate_up_hessians = []
        down_hessians = []
        for index in range(first, min(first + batch_size, layout.num_experts)):
            expert = inputs.experts.read(index).to(device)
            tokens, choices = (inputs.topk_ids == index).nonzero(as_tuple=True)
            x = inputs.x[tokens]
            weights = inputs.topk_weights[tokens, choices]
            batch.append(expert)
            gate_up_hessians.append(_hessian(x, weights, prior=layer_moment))
            down_hessians.append(_hessian(hidden_rows(x, expert, inputs.activation), weights, prior=identity))
        gate_ups = _solve(batch, gate_up, gate_up_hessians, format)
        downs = _solve(batch, ["down"], down_hessians, format)
        for expert, its_gate_up, its_down in zip(batch, gate_ups, downs, strict=True):
            yield RoundedExpert(expert.matrices, ConvertedExpert(its_gate_up | its_down, expert.biases))


def _solve(
    batch: list[Expert], projections: list[str], hessians: list[Tensor], format: Format
) -> list[dict[str, Quantized]]:
    """For each expert, these projections by name. They read the same input, and get the same global scale.

    hessians: FP32 [inputs, inputs] for each expert.
    """
    joined = torch.stack([torch.cat([expert.matrices[name] for name in projections]) for expert in batch])
    global_scales = [
        global_scale_for(largest_magnitude(matrix), format, searches=True, device=joined.device) for matrix in joined
    ]
    present = [scale for scale in global_scales if scale is not None]  # MXFP4 has none
    codes, scales = gptq(joined, torch.stack(hessians), format, torch.stack(present) if present else None)
    codes = codes.unflatten(1, (len(projections), -1))
    scales = scales.unflatten(1, (len(projections), -1))
    return [
        {
            name: Quantized(format, codes[expert, part], scales[expert, part], global_scale=global_scale)
            for part, name in enumerate(projections)
        }
        for expert, global_scale in enumerate(global_scales)
    ]


def _second_moment(rows: Tensor, weights: Tensor) -> Tensor:
    """FP32 [width, width] from rows [tokens, width] and weights [tokens]. Its diagonal averages 1, unless all is 0."""
    rows = rows.float() * weights[:, None]
    moment = rows.T @ rows
    return moment / moment.diagonal().mean().clamp(min=1e-30)


def _hessian(rows: Tensor, weights: Tensor, prior: Tensor) -> Tensor:
    """The expert's own moment, shrunk toward `prior`, so that an expert with few tokens or none does well."""
    own = len(rows) / (len(rows) + _PRIOR_TOKENS)
    hessian = torch.lerp(prior, _second_moment(rows, weights), own)
    hessian.diagonal().add_(_DAMPING)
    return hessian
