"""Reading a layer straight from a checkpoint's files, with no engine: to run it, or only to check it."""

import os
from dataclasses import replace

import torch

from fp4_moe_kernels import Activation, ExpertWeights, Fp4Experts, Usage
from fp4_moe_plugin.checkpoint.config import (
    Declaration,
    declaration_of,
    dtype_of,
    is_gpt_oss,
    top_k_of,
    weights_inputs,
)
from fp4_moe_plugin.checkpoint.dialects.base import layer_key
from fp4_moe_plugin.checkpoint.encodings import CODES
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.checkpoint.layers import StoredLayer, find_layers
from fp4_moe_plugin.conventions import activation_of, settle_one
from fp4_moe_plugin.errors import CheckpointError
from fp4_moe_plugin.loading.builder import LayerSettings, build_layer
from fp4_moe_plugin.loading.collector import Collector
from fp4_moe_plugin.loading.options import Options


def load_experts(
    model: str | os.PathLike[str],
    layer: int = 0,
    activations: str = "auto",
    backend: str = "auto",
    device: str | torch.device = "cpu",
    *,
    activation: Activation | None = None,
) -> Fp4Experts:
    """The routed experts of the model's layer number `layer`.

    model: a folder or a Hugging Face name. Unquantized experts become NVFP4 as they load.
    activations, backend: as the options of the same names in vLLM.
    activation: the function between the GEMMs, for a family that neither fp4_moe nor Transformers has code for.
    """
    options = Options(activations=activations, backend=backend)
    checkpoint = Checkpoint(model)
    declaration = declaration_of(checkpoint.config, checkpoint.quantization)
    layers = _layers_by_number(checkpoint)
    if layer not in layers:
        raise CheckpointError(f"Layer {layer} has no routed experts. These have: {', '.join(map(str, layers))}.")
    stored = settle_one(checkpoint.config, layers[layer])
    return build_experts(checkpoint, declaration, stored, options, torch.device(device), activation)


def _layers_by_number(checkpoint: Checkpoint) -> dict[int, StoredLayer]:
    """Those of the main model. A draft model numbers its own from zero again."""
    layers = {}
    for layer in find_layers(checkpoint):
        if key := layer_key(layer.layout.name):
            is_draft, number = key
            if not is_draft:
                layers[number] = layer
    return layers


def build_experts(
    checkpoint: Checkpoint,
    declaration: Declaration,
    layer: StoredLayer,
    options: Options,
    device: torch.device,
    activation: Activation | None = None,
) -> Fp4Experts:
    """`layer` must have been through `conventions.settle`, which gives its row order and its activation."""
    config = checkpoint.config
    settings = LayerSettings(
        activation=activation or activation_of(layer),
        usage=Usage(top_k=top_k_of(config) or 1, dtype=dtype_of(config)),
        weights_inputs=weights_inputs(config),
        batch_invariant=os.environ.get("VLLM_BATCH_INVARIANT") == "1",
    )
    return build_layer(_collect(checkpoint, declaration, layer, device), options, settings).experts


def read_weights(checkpoint: Checkpoint, layer: StoredLayer, device: torch.device) -> ExpertWeights:
    """The FP4 weights that `build_experts` would run."""
    declaration = declaration_of(checkpoint.config, checkpoint.quantization)
    return _collect(checkpoint, declaration, layer, device).finish(static=False, bias_dtype=None)


def check_experts(checkpoint: Checkpoint, declaration: Declaration, layer: StoredLayer) -> Collector:
    """A collector that has checked the layer and kept none of it."""
    return _collect(checkpoint, declaration, layer, torch.device("meta"))


def _collect(checkpoint: Checkpoint, declaration: Declaration, layer: StoredLayer, device: torch.device) -> Collector:
    layout = replace(layer.layout, biased=is_gpt_oss(checkpoint.config))
    collector = Collector(layout, declaration, device)
    skips_codes = device.type == "meta" and layer.is_packed  # any byte is a valid pair of codes
    for name, stored in layer.entries:
        tensor = stored.outline() if skips_codes and name.suffix in CODES else stored.read()
        collector.add_stored(stored.name, name, tensor, layer.stacking)
    return collector
