"""What a checkpoint holds, as far as that decides which code serves each layer."""

from dataclasses import dataclass
from typing import Any

from sglang.srt.model_loader.loader import DefaultModelLoader

from fp4_moe_plugin.checkpoint.config import Declaration, declaration_of, quantization_config
from fp4_moe_plugin.checkpoint.dense import is_plain, other_tensors
from fp4_moe_plugin.checkpoint.dialects.base import Json, layer_key
from fp4_moe_plugin.checkpoint.encodings import Parts
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.checkpoint.layers import StoredLayer, find_layers
from fp4_moe_plugin.errors import CheckpointError, InputError
from fp4_moe_plugin.loading.preflight import require_servable
from fp4_moe_plugin.loading.whole_model import overridden
from fp4_moe_plugin.serving.sglang import NAME


@dataclass(frozen=True)
class Contents:
    """checkpoint: None with dummy weights, when no tensor is known.

    quantization: the quantization config, empty for an unquantized checkpoint.
    layers: the MoE layers of the main model.
    quantized_matrices: those outside the routed experts, by the name that each has unquantized.
    """

    checkpoint: Checkpoint | None
    quantization: Json
    declaration: Declaration
    layers: list[StoredLayer]
    quantized_matrices: dict[str, Parts]

    def stored_layer(self, prefix: str, number: int) -> StoredLayer | None:
        """The checkpoint's layer for SGLang's of this name and number. Names differ between the two, numbers do not."""
        if self.checkpoint is None:
            return None
        found = [layer for layer in self.layers if layer_key(layer.layout.name) and layer.index == number]
        if len(found) > 1:  # a model of several decoders
            found = [layer for layer in found if layer.layout.name == prefix] or found
        if not found:
            raise CheckpointError(
                f"The checkpoint has no experts for {prefix}. Check that config.json belongs to these weights."
            )
        if len(found) > 1:
            names = " and ".join(layer.layout.name for layer in found)
            raise InputError(f"fp4_moe cannot tell which of {names} is SGLang's {prefix}. Serve this model with vLLM.")
        return found[0]

    def is_served(self, layer: StoredLayer | None) -> bool:
        """Whether the plugin takes it. A layer that an FP4 checkpoint leaves in another format stays so."""
        return layer is None or layer.is_packed or self.declaration.dialect is None

    @property
    def has_quantized_linear_layers(self) -> bool:
        return bool(self.quantized_matrices) if self.checkpoint else bool(self.quantization)

    @property
    def quantizes_more_than_fp4_experts(self) -> bool:
        settings = self.quantization.get("quantization", self.quantization)  # hf_quant_config.json nests them
        has_cache = any(value for key, value in settings.items() if key.startswith("kv_cache"))
        has_other_experts = any(layer.is_quantized and not layer.is_packed for layer in self.layers)
        return self.has_quantized_linear_layers or has_cache or has_other_experts


def read_contents(model_config: Any, load_config: Any, overrides: Json) -> Contents:
    """`overrides` are the user's changes to config.json. Only the headers of the weights' files are read."""
    if load_config.load_format == "dummy":
        config = model_config.hf_config.to_dict()
        config.pop(NAME, None)  # the options, which SGLang has copied there
        quantization = quantization_config(config) or {}
        return Contents(None, quantization, declaration_of(config, quantization), layers=[], quantized_matrices={})

    # This downloads a Hugging Face name, as the load is about to.
    folder, _files, _is_safetensors = DefaultModelLoader(load_config)._prepare_weights(
        model_config.model_path, model_config.revision, fall_back_to_pt=False, verify_checksum=False
    )
    checkpoint = Checkpoint(folder, overridden(Checkpoint(folder).config, overrides))
    declaration = declaration_of(checkpoint.config, checkpoint.quantization)
    require_servable(checkpoint.config)
    layers = find_layers(checkpoint)
    others = other_tensors(checkpoint, {layer.layout.name for layer in layers})
    return Contents(
        checkpoint=checkpoint,
        quantization=checkpoint.quantization or {},
        declaration=declaration,
        layers=[layer for layer in layers if not layer.is_draft],
        quantized_matrices={name: parts for name, parts in others.items() if not is_plain(parts)},
    )
