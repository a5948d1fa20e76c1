"""`load_experts`: one layer of a checkpoint as an `Fp4Experts`, without vLLM."""

import os
from dataclasses import replace

import torch

from fp4_moe_kernels import Activation, Fp4Experts, Usage
from fp4_moe_kernels.target import target_of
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
from fp4_moe_plugin.loading.collector import Collector
from fp4_moe_plugin.loading.options import Options, choose_activations
from fp4_moe_plugin.rounding.search import loading_quantizer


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
    options = Options(activations, backend)
    checkpoint = Checkpoint(model)
    declaration = declaration_of(checkpoint.config, checkpoint.quantization)
    layers = {key[1]: each for each in find_layers(checkpoint) if (key := layer_key(each.layout.name)) and not key[0]}
    if layer not in layers:
        raise CheckpointError(f"Layer {layer} has no routed experts. These have: {', '.join(map(str, layers))}.")
    stored = settle_one(checkpoint.config, layers[layer])
    return build_experts(checkpoint, declaration, stored, options, torch.device(device), activation)


def _collector_for(
    checkpoint: Checkpoint, declaration: Declaration, layer: StoredLayer, device: torch.device
) -> Collector:
    layout = replace(layer.layout, biased=is_gpt_oss(checkpoint.config))
    quantizer = None if declaration.dialect else loading_quantizer(device)
    return Collector(layout, declaration, device, quantizer=quantizer)


def check_experts(checkpoint: Checkpoint, declaration: Declaration, layer: StoredLayer) -> Collector:
    """A collector that has checked the layer and kept none of it. Packed codes are not read: any byte is valid."""
    collector = _collector_for(checkpoint, declaration, layer, torch.device("meta"))
    for name, tensor in layer.entries:
        if layer.is_packed and name.suffix in CODES:
            collector.add_stored(tensor.name, name, tensor.outline(), layer.stacking)
        else:
            collector.add_stored(tensor.name, name, tensor.read(), layer.stacking)
    return collector


def build_experts(
    checkpoint: Checkpoint,
    declaration: Declaration,
    layer: StoredLayer,
    options: Options,
    device: torch.device,
    activation: Activation | None = None,
) -> Fp4Experts:
    """`layer` has had its conventions settled."""
    config = checkpoint.config
    activation = activation or activation_of(layer)
    collector = _collector_for(checkpoint, declaration, layer, device)
    for name, tensor in layer.entries:
        collector.add_stored(tensor.name, name, tensor.read(), layer.stacking)
    scheme = declaration.scheme(layer.layout.name)
    scheme = replace(scheme, weights=collector.format or scheme.weights)
    activations, _ = choose_activations(options.activations, scheme, target_of(device, options.backend))
    return Fp4Experts(
        collector.finish(static=activations.startswith("nvfp4_static")),
        activations,
        activation=activation,
        backend=options.backend,
        gemm=options.gemm,
        usage=Usage(top_k_of(config) or 1, dtype_of(config)),
        batch_invariant=os.environ.get("VLLM_BATCH_INVARIANT") == "1",
        weights_inputs=weights_inputs(config),
    )
