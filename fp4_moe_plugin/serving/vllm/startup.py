"""Running the checks of `loading.whole_model` around vLLM's loaders, which publish no hook for it."""

import functools
from typing import Any

from torch import nn
from vllm.distributed import get_pp_group
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import BaseModelLoader, DefaultModelLoader

from fp4_moe_plugin.checkpoint.dense import scale_block_of
from fp4_moe_plugin.checkpoint.files import INDEX
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.loading.preflight import require_servable
from fp4_moe_plugin.loading.whole_model import FillWatch, LoadCheck
from fp4_moe_plugin.serving.cpu.decoding import decoded
from fp4_moe_plugin.serving.vllm.config import NAME
from fp4_moe_plugin.serving.vllm.method import Fp4MoeMethod, Takeover, is_served

logger = init_logger("vllm.fp4_moe")


@functools.cache
def check_every_load() -> None:
    """From now on in this process, a loader that creates a model under the flag checks the load that follows."""
    create_model = BaseModelLoader.create_model

    @functools.wraps(create_model)
    def create_checked_model(loader: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        model = create_model(loader, vllm_config, model_config, prefix)
        if model_config.quantization == NAME:
            loader.load_weights = functools.partial(_load_and_check, loader)
            _decode_on_a_cpu(model, getattr(vllm_config.quant_config, "fp4_moe", None))
        return model

    BaseModelLoader.create_model = create_checked_model


def _decode_on_a_cpu(model: Any, takeover: Takeover | None) -> None:
    """Every loader, and every weight update, goes through the model's `load_weights`."""
    if takeover is None or takeover.decodes is None:
        return
    load_weights = model.load_weights
    block = scale_block_of(takeover.decodes)
    is_ours = functools.partial(is_served, takeover)
    log = functools.partial(logger.info_once, "fp4_moe: %s")
    model.load_weights = lambda weights: load_weights(decoded(weights, block, log, is_ours))


def _load_and_check(loader: Any, model: nn.Module, model_config: Any) -> None:
    """Takes the place of `loader.load_weights`, for one call."""
    del loader.load_weights
    require_servable({"model_type": model_config.hf_config.model_type})
    is_draft = model_config.runner_type == "draft"
    if not is_draft:
        _require_a_layer(model)
    if loader.load_config.load_format == "dummy":
        loader.load_weights(model, model_config)
        return

    folder = None if is_draft else _folder_of(loader, model, model_config)
    check = LoadCheck(folder, overrides=model_config.hf_overrides or {})
    for line in check.before_load():
        logger.info_once("fp4_moe did not check %s.", line)
    borrowed = _embeddings(model) if is_draft else set()  # a draft model gets the main model's later
    if isinstance(loader, DefaultModelLoader):
        _load_tracked(loader, model, model_config, check, borrowed)
    else:
        loader.load_weights(model, model_config)
    check.refuse_non_finite(model, exempt=borrowed)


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


def _folder_of(loader: Any, model: nn.Module, model_config: Any) -> str | None:
    """Where the weights are, if they are safetensors that the config.json beside them describes."""
    has_other_config = model_config.hf_config_path or callable(model_config.hf_overrides)
    if has_other_config or getattr(model, "allow_patterns_overrides", None):
        return None
    if isinstance(loader, DefaultModelLoader):  # this downloads a Hugging Face name, as the load is about to
        folder, _files, is_safetensors, index = loader._prepare_weights(
            model_name_or_path=model_config.model,
            subfolder=None,
            revision=model_config.revision,
            fall_back_to_pt=True,
            allow_patterns_overrides=None,
        )
        return folder if is_safetensors and index == INDEX else None
    if loader.load_config.load_format == "runai_streamer" and not model_config.model_weights:
        return model_config.model
    return None


def _load_tracked(loader: Any, model: nn.Module, model_config: Any, check: LoadCheck, borrowed: set[str]) -> None:
    """Load the model with vLLM's default loader, and refuse it if a parameter was left unfilled."""
    watch = FillWatch(model, exempt=borrowed | _filled_indirectly(model))
    reports: list[set[str] | None] = []  # the names that the model says it loaded, or None if it does not say
    is_ours_to_check = loader.enable_weights_track is None  # or else the user has chosen vLLM's own check, or none
    if is_ours_to_check:
        loader.enable_weights_track = True
        loader.track_weights_loading = lambda _model, loaded, **_options: reports.append(loaded)
    get_all_weights = loader.get_all_weights
    loader.get_all_weights = lambda *arguments: check.follow(get_all_weights(*arguments))
    with check.explaining_errors(engine="vLLM"):
        loader.load_weights(model, model_config)
    if is_ours_to_check and None not in reports:
        reported = {name for report in reports for name in report or ()}
        check.refuse_unfilled(watch.unfilled(reported))


def _filled_indirectly(model: nn.Module) -> set[str]:
    """The parameters of the experts, which are checked as they are collected, and of layers quantized at load."""
    names: set[str] = set()
    for prefix, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        if isinstance(module, RoutedExperts) or getattr(method, "uses_meta_device", False):
            names.update(name for name, _ in module.named_parameters(prefix))
    return names


def _embeddings(model: nn.Module) -> set[str]:
    modules = model.named_modules(remove_duplicate=False)
    return {f"{name}.weight" for name, module in modules if isinstance(module, VocabParallelEmbedding)}
