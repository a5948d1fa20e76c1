"""Where the plugin joins SGLang's start-up. Without the flag, each hook only calls SGLang's own function.

SGLang's code asks in many places which method a checkpoint was quantized with. So a `ModelConfig` keeps the name that
it would have without the flag, and is marked with `uses_fp4_moe`.
"""

from typing import Any

from sglang.srt.arg_groups.choices import add_quantization_method_choices

from fp4_moe_plugin.serving.cpu import is_switched_on
from fp4_moe_plugin.serving.sglang import NAME, flags
from fp4_moe_plugin.serving.sglang.patching import Original, wrap


def install() -> None:
    wrap(
        {
            "model_loader.utils.get_model_architecture": _get_model_architecture,
            "model_loader.loader._get_quantization_config": _get_quantization_config,
            "model_loader.loader._initialize_model": _initialize_model,
        }
    )
    flags.install()
    if is_switched_on():
        from fp4_moe_plugin.serving.sglang.cpu import hooks as cpu_hooks

        cpu_hooks.install()
    # These come last, so that the flag is accepted only if all the rest is in place.
    wrap({"configs.model_config.ModelConfig._verify_quantization": _verify_quantization})
    add_quantization_method_choices([NAME])


def _uses_plugin(model_config: Any) -> bool:
    return getattr(model_config, "uses_fp4_moe", False)


def _verify_quantization(original: Original, model_config: Any) -> None:
    if str(model_config.quantization).lower() == NAME:
        model_config.uses_fp4_moe = not model_config.is_draft_model  # a draft model inherits the flag
        model_config.quantization = None
    original(model_config)


def _get_model_architecture(original: Original, model_config: Any) -> Any:
    """For most methods SGLang swaps Mixtral for a version that has no MoE layer to take over."""
    if not _uses_plugin(model_config):
        return original(model_config)
    method = model_config.quantization
    model_config.quantization = None
    try:
        return original(model_config)
    finally:
        model_config.quantization = method


def _get_quantization_config(original: Original, model_config: Any, load_config: Any) -> Any:
    if not _uses_plugin(model_config):
        return original(model_config, load_config)
    from fp4_moe_plugin.serving.sglang.takeover import take_over

    return take_over(model_config, load_config, build_native_config=lambda: original(model_config, load_config))


def _initialize_model(original: Original, model_config: Any, load_config: Any, quant_config: Any = None) -> Any:
    model = original(model_config, load_config, quant_config)
    if _uses_plugin(model_config):
        from fp4_moe_plugin.serving.sglang.weights import join_model

        join_model(model, quant_config.fp4_moe)
    return model
