"""Converting with calibration text, a layer at a time.

All the text goes through the model as one batch. So each MoE layer is reached once, with all its inputs,
and is converted there and then from weights that are read an expert at a time.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fp4_moe_kernels import Activation, Quantized
from fp4_moe_kernels.formats.spec import NVFP4_RANGE, Format
from fp4_moe_plugin.checkpoint.dense import DenseExperts, fp8_block
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.conventions import activation_of
from fp4_moe_plugin.convert.output import ConvertedExpert, Rounded
from fp4_moe_plugin.errors import CheckpointError
from fp4_moe_plugin.modeling.dense_moe import dense_moe, hidden_rows
from fp4_moe_plugin.modeling.hf_model import load_without_experts
from fp4_moe_plugin.modeling.wide_products import WideProducts
from fp4_moe_plugin.rounding.gptq import gptq
from fp4_moe_plugin.rounding.search import global_scale_for, largest_size

_HEADROOM = 16  # over the largest input seen; E4M3 block scales have the range to spare
_PRIOR_TOKENS = 1024  # an expert's own statistics outweigh the layer's once it has seen this many
# Of the mean diagonal. On Granite, 0.5 in place of the usual 0.01 costs 1% more error on text like the calibration's,
# and saves 15% on code and 7% on maths.
_DAMPING = 0.5
_BATCH_VALUES = 2**23  # of the matrices and Hessians that are solved together


@dataclass(frozen=True)
class LayerInputs:
    """What one layer saw. `largest` holds the largest magnitude at each GEMM's input."""

    experts: DenseExperts
    activation: Activation
    x: Tensor
    topk_weights: Tensor
    topk_ids: Tensor
    largest: tuple[float, float]


def calibrate(source: Checkpoint, windows: Tensor, device: torch.device, visit: Callable[[LayerInputs], None]) -> None:
    model, slots = load_without_experts(source)

    def run(experts: DenseExperts, activation: Activation, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        sizes = [0.0]
        y = dense_moe(experts.read, activation, x, weights, ids, lambda hidden: sizes.append(largest_size(hidden)))
        if not y.isfinite().all():
            raise CheckpointError(f"The model gives NaN or infinity at {experts.layout.name}. Check the source model.")
        visit(LayerInputs(experts, activation, x, weights.float(), ids, (largest_size(x), max(sizes))))
        return y

    for slot, layer in slots:
        activation = activation_of(layer)
        slot.experts = functools.partial(run, DenseExperts(layer, fp8_block(source)), activation)
    decoder = model.get_decoder()
    decoder = decoder.get_decoder() if decoder is not model else decoder
    _stream_layers(decoder, device)
    with WideProducts():
        decoder(input_ids=windows.to(device), use_cache=False)


def _stream_layers(decoder: Any, device: torch.device) -> None:
    """Each layer is on the device only while it runs, and is dropped after."""
    for child in decoder.children():
        if not isinstance(child, nn.ModuleList):
            child.to(device)
            continue
        for layer in child:
            layer.register_forward_pre_hook(lambda module, _: module.to(device) and None)
            layer.register_forward_hook(lambda module, *_: module.to("meta") and None)


def with_input_scales(rounded: Rounded, largest: tuple[float, float]) -> Rounded:
    """One scale for all experts, since a token is quantized once, and a rare expert sees too few to tell."""
    first, second = (torch.tensor(NVFP4_RANGE / (_HEADROOM * max(size, 1e-6)), dtype=torch.float32) for size in largest)
    for matrices, converted in rounded:
        yield matrices, replace(converted, input_scales={p: second if p == "down" else first for p in matrices})


def round_with_gptq(inputs: LayerInputs, format: Format) -> Iterator[tuple[dict[str, Tensor], ConvertedExpert]]:
    layout, device = inputs.experts.layout, inputs.x.device
    pooled = _second_moment(inputs.x, torch.ones(len(inputs.x), device=device))
    identity = torch.eye(layout.intermediate, device=device)
    step = max(1, _BATCH_VALUES // max(layout.hidden, 2 * layout.intermediate) ** 2)
    for first in range(0, layout.num_experts, step):
        batch, moments = [], []
        for index in range(first, min(first + step, layout.num_experts)):
            matrices, biases = inputs.experts.read(index)
            batch.append(({projection: matrix.to(device) for projection, matrix in matrices.items()}, biases))
            token, slot = (inputs.topk_ids == index).nonzero(as_tuple=True)
            x, weights = inputs.x[token], inputs.topk_weights[token, slot]
            hidden = hidden_rows(x, batch[-1], inputs.activation)
            moments.append((_hessian(x, weights, pooled), _hessian(hidden, weights, identity)))
        results: list[dict[str, Quantized]] = [{} for _ in batch]
        for projections, hessians in zip((layout.projections[:-1], ("down",)), zip(*moments, strict=True), strict=True):
            stack = torch.stack([torch.cat([matrices[p] for p in projections]) for matrices, _ in batch])
            outer = [global_scale_for(largest_size(matrix), format, True, device) for matrix in stack]
            known = [scale for scale in outer if scale is not None]
            codes, scales = gptq(stack, torch.stack(hessians), format, torch.stack(known) if known else None)
            for i, result in enumerate(results):
                parts = zip(
                    projections, codes[i].chunk(len(projections)), scales[i].chunk(len(projections)), strict=True
                )
                result |= {
                    p: Quantized(format, part_codes, part_scales, None, outer[i])
                    for p, part_codes, part_scales in parts
                }
        yield from (
            (matrices, ConvertedExpert(result, biases))
            for (matrices, biases), result in zip(batch, results, strict=True)
        )


def _second_moment(rows: Tensor, weights: Tensor) -> Tensor:
    """Scaled to a mean diagonal of 1, or zero if the rows are."""
    rows = rows.float() * weights[:, None]
    moment = rows.T @ rows
    return moment / moment.diagonal().mean().clamp(min=1e-30)


def _hessian(rows: Tensor, weights: Tensor, prior: Tensor) -> Tensor:
    """The expert's own moment, shrunk toward `prior`, so that an expert with few tokens or none does well."""
    own = len(rows) / (len(rows) + _PRIOR_TOKENS)
    hessian = torch.lerp(prior, _second_moment(rows, weights), own)
    hessian.diagonal().add_(_DAMPING)
    return hessian
