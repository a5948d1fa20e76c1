"""Where a model's quality is lost: in which layers, and at which tokens."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fp4_moe_kernels import ExpertWeights, Fp4Experts, Quantized
from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_kernels.target import default_device
from fp4_moe_plugin.audit import Audit
from fp4_moe_plugin.checkpoint.config import dtype_of
from fp4_moe_plugin.checkpoint.dense import (
    Expert,
    declared_scale_block,
    decode_stored,
    is_plain,
    other_tensors,
)
from fp4_moe_plugin.checkpoint.dialects.base import LayerKey, layer_key
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.evaluate.divergence import Measurement, standard_error
from fp4_moe_plugin.evaluate.reference import Reference
from fp4_moe_plugin.loading.load import read_weights
from fp4_moe_plugin.loading.model import experts_of
from fp4_moe_plugin.loading.options import Options
from fp4_moe_plugin.modeling.dense_moe import Fetch
from fp4_moe_plugin.modeling.gradients import ExpertsTrace, LinearTrace, kl_of, trace_gradients
from fp4_moe_plugin.modeling.streaming import StreamedModel
from fp4_moe_plugin.modeling.tokenizer import Tokenizer
from fp4_moe_plugin.modeling.wide_products import WideProducts

_WORST_TOKENS = 10
_CONTEXT_TOKENS = 16


@dataclass(frozen=True)
class LayerLoss:
    """One of the decoder's layers. The KLs are estimates of what that part would cost if all else were exact.

    experts: their format, or None if the layer has none. other_kl: of its other quantized matrices.
    rerouted: the share of tokens that go to another set of experts than in the reference.
    """

    layer: int
    experts: str | None
    kl: float
    kl_se: float
    other_kl: float
    rerouted: float | None


@dataclass(frozen=True)
class TokenLoss:
    """token: the true one after `context`. Each probability is that of `token`, and each choice the likeliest token."""

    position: int
    kl: float
    context: str
    token: str
    probability: float
    reference_probability: float
    choice: str
    reference_choice: str


def worst_tokens(measurement: Measurement, tokenizer: Tokenizer, ids: Tensor) -> list[TokenLoss]:
    """ids: the text's, of which all but the first were predicted."""
    scores = measurement.scores
    worst = []
    for index in scores.kl.argsort(descending=True, stable=True)[:_WORST_TOKENS].tolist():
        window_start = index - index % tokenizer.window  # the model saw nothing earlier
        loss = TokenLoss(
            position=index + 1,
            kl=scores.kl[index].item(),
            context=tokenizer.decode(ids[max(window_start, index + 1 - _CONTEXT_TOKENS) : index + 1]),
            token=tokenizer.decode(ids[index + 1]),
            probability=scores.target[index].exp().item(),
            reference_probability=scores.reference_target[index].exp().item(),
            choice=tokenizer.decode(scores.choice[index]),
            reference_choice=tokenizer.decode(scores.reference_choice[index]),
        )
        worst.append(loss)
    return worst


class LayerMeter:
    """Goes once through the reference and back, and gives each of the model's layers the reference's own inputs."""

    def __init__(self, model: Checkpoint, activations: str, reference: Reference) -> None:
        self._model = model
        self._options = Options(activations)
        self._reference = reference
        self._device = default_device()
        layers = Audit(model).layers
        self._layers = {layer_key(layer.layout.name): layer for layer in layers}
        self._others = other_tensors(model, {layer.layout.name for layer in layers})
        self._formats: dict[LayerKey | None, str] = {}
        self._kls: dict[LayerKey | None, Tensor] = {}  # [tokens]
        self._other_sums: dict[LayerKey | None, float] = defaultdict(float)
        self._held: tuple[StoredLayer, ExpertWeights] | None = None  # the reference's last FP4 layer

    @torch.no_grad()
    def measure(
        self, windows: list[Tensor], measurement: Measurement, advance: Callable[[int], None]
    ) -> list[LayerLoss]:
        """windows: each [1, tokens]. A shorter last one is left out. `advance` is told of each layer of experts."""
        batch = torch.cat([window for window in windows if window.shape == windows[0].shape])
        streamed = StreamedModel(self._reference.checkpoint, self._device)
        on_experts = functools.partial(self._measure_experts, advance)
        trace_gradients(streamed, batch, on_experts, self._measure_linear, self._decoder_of)
        losses = []
        for key in sorted(key for key in self._kls.keys() | self._other_sums.keys() if key is not None):
            kls = self._kls.get(key, torch.zeros(batch.numel()))
            loss = LayerLoss(
                layer=key.number,
                experts=self._formats.get(key),
                kl=kls.mean().item(),
                kl_se=standard_error(kls),
                other_kl=self._other_sums[key] / batch.numel(),
                rerouted=measurement.rerouted.get(key),
            )
            losses.append(loss)
        return losses

    def _measure_experts(self, advance: Callable[[int], None], trace: ExpertsTrace) -> None:
        key = layer_key(trace.layer.layout.name)
        layer = self._layers[key]
        experts = experts_of(self._model, layer, self._options, self._device)
        with WideProducts():
            y = experts(trace.x.to(dtype_of(self._model.config)), trace.topk_weights, trace.topk_ids)
        self._kls[key] = kl_of(y.float() - trace.y, trace.gradient).cpu()
        if isinstance(experts, Fp4Experts):
            self._formats[key] = experts.weight_format
        else:
            self._formats[key] = "fp8" if layer.is_fp8 else "integer" if layer.is_quantized else "16-bit"
        advance(1)

    def _measure_linear(self, trace: LinearTrace) -> None:
        parts = self._others.get(trace.name)
        if parts is not None and not is_plain(parts) and not self._reference.is_the_model:
            ours = decode_stored(trace.name, parts, declared_scale_block(self._model)).to(trace.weight.device)
            self._other_sums[layer_key(trace.name)] += trace.kl_with(ours)

    def _decoder_of(self, layer: StoredLayer) -> Fetch | None:
        """For a layer that the reference runs in FP4."""
        is_rounded_on_loading = self._reference.is_the_model and self._reference.checkpoint.quantization is None
        return functools.partial(self._decoded_expert, layer) if layer.is_packed or is_rounded_on_loading else None

    def _decoded_expert(self, layer: StoredLayer, index: int) -> Expert:
        if self._held is None or self._held[0] is not layer:
            self._held = layer, read_weights(self._reference.checkpoint, layer, self._device)
        weights = self._held[1]
        expert = Expert(matrices={}, biases={})
        for name, part in weights.projections.items():
            values = Quantized(FORMATS[weights.format], part.codes[index], part.scales[index]).dequantize()
            expert.matrices[name] = values * part.global_scales[index]
            if part.bias is not None:
                expert.biases[name] = part.bias[index]
        return expert
