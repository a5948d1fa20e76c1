"""`load_model`: a whole checkpoint as a Transformers model, with the plugin's experts in it."""

import functools
import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor

from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_plugin.checkpoint.config import declaration_of, dtype_of
from fp4_moe_plugin.checkpoint.dense import DenseExperts, Expert, declared_scale_block
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.conventions import activation_of
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.loading.load import build_experts
from fp4_moe_plugin.loading.options import Options
from fp4_moe_plugin.modeling.dense_moe import dense_moe
from fp4_moe_plugin.modeling.hf_model import load_without_experts
from fp4_moe_plugin.modeling.wide_products import WideProducts

_GENERATION_CONFIG = "generation_config.json"


def load_model(
    model: str | os.PathLike[str], activations: str = "auto", device: str | torch.device = "cpu", backend: str = "auto"
) -> Any:
    """A Transformers model for inference, on `device`, whose routed experts are `Fp4Experts`.

    model: a folder or a Hugging Face name. Unquantized experts become NVFP4 as they load.
    activations, backend: as the options of the same names in a server.
    """
    options = Options(activations=activations, backend=backend)
    checkpoint = Checkpoint(model)
    declaration_of(checkpoint.config, checkpoint.quantization)  # refuses experts in another quantization
    return build_model(checkpoint, options, torch.device(device))


def build_model(checkpoint: Checkpoint, options: Options, device: torch.device, is_reference: bool = False) -> Any:
    """As `load_model`, but the checkpoint may also be one with no FP4 at all, such as an FP8 one.

    Layers that are quantized in another way, experts or not, are decoded to the model's type.
    is_reference: if so, FP8 experts get 16-bit inputs. If not, those are rounded to FP8, as in vLLM's kernels.
    """
    model, slots, _ = load_without_experts(checkpoint)
    model.to(device)
    for slot, layer in slots:
        slot.experts = experts_of(checkpoint, layer, options, device, is_reference)
    if (checkpoint.folder / _GENERATION_CONFIG).exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(checkpoint.folder)
    if device.type == "cpu":
        model.forward = _with_wide_products(model.forward)
    model.save_pretrained = _refuse_to_save
    return model


def experts_of(
    checkpoint: Checkpoint, layer: StoredLayer, options: Options, device: torch.device, is_reference: bool = False
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """One layer of `build_model`, as a function of (x, topk_weights, topk_ids)."""
    if layer.is_packed or checkpoint.quantization is None:
        declaration = declaration_of(checkpoint.config, checkpoint.quantization)
        return build_experts(checkpoint, declaration, layer, options, device)
    experts = DenseExperts(layer, declared_scale_block(checkpoint))

    def read(expert: int) -> Expert:
        return experts.read(expert).to(device, dtype_of(checkpoint.config))

    if is_reference:  # all its layers are like this, and might not fit in memory
        return functools.partial(dense_moe, read, activation_of(layer))
    inputs = FORMATS["fp8"] if layer.is_fp8 else None
    return functools.partial(dense_moe, functools.cache(read), activation_of(layer), inputs=inputs)


def _with_wide_products(forward: Any) -> Any:
    @functools.wraps(forward)  # `generate` reads its signature
    def wide_forward(*arguments: Any, **options: Any) -> Any:
        with WideProducts():
            return forward(*arguments, **options)

    return wide_forward


def _refuse_to_save(*_arguments: Any, **_options: Any) -> NoReturn:
    raise InputError(
        "This model's experts are encoded for one device's kernels, so nothing could load what it would save. "
        "Keep the folder that it came from, or write one with fp4-moe convert."
    )
