"""Checking the whole model as vLLM loads it. With a quantization method, vLLM itself lets a tensor be missing.

Before the load, the files' names and shapes are held against the architecture. After it, each parameter must have
been filled, and must be finite. That runs on the device, so no weight is read from the disk a second time.

It uses parts of vLLM 0.36's loaders that are not a published interface.
"""

import functools
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_pp_group
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import BaseModelLoader, DefaultModelLoader

from fp4_moe_plugin.audit import Audit, refuse
from fp4_moe_plugin.checkpoint.dialects.base import Json
from fp4_moe_plugin.checkpoint.families import why_unservable
from fp4_moe_plugin.checkpoint.files import INDEX, Checkpoint, read_json
from fp4_moe_plugin.checkpoint.names import usual_name
from fp4_moe_plugin.checkpoint.values import is_finite
from fp4_moe_plugin.errors import CheckpointError, InputError, LayoutError
from fp4_moe_plugin.serving.vllm.method import Fp4MoeMethod

logger = init_logger("vllm.fp4_moe")

_MUST_BE_LOADED = ("weight", "weight_packed", "weight_scale", "weight_scale_inv")


def watch_the_load() -> None:
    """Called while vLLM builds a model. It gives a plugin no hold on the loader, which is found on the stack."""
    for frame, _ in traceback.walk_stack(None):
        loader = frame.f_locals.get("self") if frame.f_code.co_name == "load_model" else None
        if isinstance(loader, BaseModelLoader):
            if "load_weights" not in vars(loader):
                loader.load_weights = functools.partial(_load_and_check, loader)
            return


def _load_and_check(loader: Any, model: nn.Module, model_config: Any) -> None:
    del loader.load_weights  # back to the class's own
    if reason := why_unservable({"model_type": model_config.hf_config.model_type}):
        raise InputError(f"{reason}. Serve it without fp4_moe.")
    is_draft = model_config.runner_type == "draft"
    if not is_draft:
        _require_a_layer(model)
    if loader.load_config.load_format == "dummy":
        loader.load_weights(model, model_config)
        return
    audit = None if is_draft else _audit_of(loader, model, model_config)
    is_verified = False
    if audit:
        findings = audit.shapes()
        # Overrides may cut a model short on purpose.
        refuse(findings.problems + ([] if model_config.hf_overrides else audit.surplus_layers()))
        for line in findings.unchecked:
            logger.info_once(f"fp4_moe did not check {line}.".replace("%", "%%"))
        is_verified = not findings.unchecked

    if isinstance(loader, DefaultModelLoader):
        unfilled = _load_tracked(loader, model, model_config, audit)
        if is_verified:  # the matrices are all there, so only a scale that the config calls for can be absent
            unfilled = [name for name in unfilled if "scale" in name]
        if unfilled:
            refuse(audit.declarations().problems if audit else [])
            refuse(f"{name} is missing: nothing in the checkpoint filled it" for name in unfilled)
    else:
        loader.load_weights(model, model_config)

    suspects = [name for name, tensor in model.named_parameters() if not tensor.is_meta and not is_finite(tensor.data)]
    if suspects:
        refuse(audit.non_finite() if audit else [])  # by the checkpoint's names, since vLLM fuses and renames
        loaded = [name for name in suspects if name.endswith(".weight")]
        if not audit:
            embeddings = _embeddings(model) if is_draft else set()
            refuse(f"{name} holds NaN or infinity" for name in loaded if name not in embeddings)


def _require_a_layer(model: nn.Module) -> None:
    """Some models choose their experts' kernels themselves, and never ask the quantization config."""
    layers = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    if any(isinstance(layer.quant_method, Fp4MoeMethod) for layer in layers):
        return
    if get_pp_group().world_size > 1:  # the other stages may have them
        logger.warning("fp4_moe serves no layer of this pipeline stage.")
        return
    raise InputError(
        f"fp4_moe would serve no layer: vLLM's {type(model).__name__} keeps its experts on its own kernels, or the "
        "config excludes them all. Serve this model without --quantization fp4_moe."
    )


def _audit_of(loader: Any, model: nn.Module, model_config: Any) -> Audit | None:
    """None unless the weights are safetensors in a folder, under a config.json that describes them."""
    overrides = model_config.hf_overrides or {}
    if model_config.hf_config_path or callable(overrides) or getattr(model, "allow_patterns_overrides", None):
        return None
    if isinstance(loader, DefaultModelLoader):  # it downloads a Hugging Face name, as the load is about to
        folder, _, is_safetensors, index = loader._prepare_weights(
            model_config.model, None, model_config.revision, True, None
        )
        if not is_safetensors or index != INDEX:
            return None
    elif loader.load_config.load_format == "runai_streamer" and not model_config.model_weights:
        folder = model_config.model
    else:
        return None
    if not (Path(folder) / "config.json").is_file():
        return None
    try:
        return Audit(Checkpoint(folder, _overridden(read_json(Path(folder) / "config.json"), overrides)))
    except LayoutError:  # vLLM's code for the model may still hand the experts over one by one
        return None


def _overridden(config: Json, overrides: Mapping[str, Any]) -> Json:
    result = dict(config)
    for key, value in overrides.items():
        is_nested = isinstance(value, dict) and isinstance(config.get(key), dict)
        result[key] = _overridden(config[key], value) if is_nested else value
    return result


def _load_tracked(loader: Any, model: nn.Module, model_config: Any, audit: Audit | None) -> list[str]:
    """Loads the model, and gives the names of the parameters that nothing filled.

    Some models misreport what they loaded, so its first values must also be unchanged for a parameter to count.
    """
    watched = _watched(model, model_config.runner_type == "draft")
    before = {name: _first_bytes(parameter) for name, parameter in watched.items()}
    reported: set[str] = set()
    current: list[str] = []

    def weights(*arguments: Any) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in type(loader).get_all_weights(loader, *arguments):
            current[:] = [f"{name} {list(tensor.shape)}"]
            yield usual_name(name), tensor
        current.clear()

    loader.get_all_weights = weights
    if loader.enable_weights_track is None:  # or else the user has chosen vLLM's own check, or none
        loader.enable_weights_track = True
        loader.track_weights_loading = lambda _model, loaded, **_: reported.update(
            watched if loaded is None else loaded
        )
    else:
        reported.update(watched)
    try:
        loader.load_weights(model, model_config)
    except (InputError, torch.OutOfMemoryError):
        raise
    except (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, ValueError) as error:
        refuse(audit.declarations().problems if audit else [])
        if not current:
            raise
        raise CheckpointError(
            f"vLLM's code for this model stopped at {current[0]} ({type(error).__name__}: {str(error)[:300]}). "
            "Check that config.json belongs to these weights."
        ) from error
    return [name for name in watched if name not in reported and _first_bytes(watched[name]) == before[name]]


def _watched(model: nn.Module, is_draft: bool) -> dict[str, Tensor]:
    """Experts are checked as they are collected, and a draft model borrows its embeddings later."""
    skipped = _embeddings(model) if is_draft else set()
    for prefix, module in model.named_modules():
        if isinstance(module, RoutedExperts) or getattr(
            getattr(module, "quant_method", None), "uses_meta_device", False
        ):
            skipped.update(name for name, _ in module.named_parameters(prefix))
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if name.rpartition(".")[2] in _MUST_BE_LOADED and name not in skipped and parameter.numel()
        if not parameter.is_meta
    }


def _embeddings(model: nn.Module) -> set[str]:
    modules = model.named_modules(remove_duplicate=False)
    return {f"{name}.weight" for name, module in modules if isinstance(module, VocabParallelEmbedding)}


def _first_bytes(parameter: Tensor) -> list[int]:
    row = parameter.data[(0,) * (parameter.ndim - 1)].reshape(-1)
    return row[:16].contiguous().view(torch.uint8).tolist()
