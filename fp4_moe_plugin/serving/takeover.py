"""Giving the routed experts to the plugin, and every other layer to vLLM's own method for the checkpoint."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts

from fp4_moe_patches import vllm_stacked_experts
from fp4_moe_plugin.checkpoint.config import Declaration, declaration_of
from fp4_moe_plugin.checkpoint.files import needs_side_file
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.serving import internals, startup
from fp4_moe_plugin.serving.method import Fp4MoeMethod, deliver_stacked

logger = init_logger("vllm.fp4_moe")


def take_over(config: Any, model: str, hf_config: Any, revision: str | None) -> None:
    quantization, model_config = config.quantization, hf_config.to_dict()
    if quantization is not None and needs_side_file(quantization):
        quantization = quantization | internals.side_file(model, revision)
    declaration = declaration_of(model_config, quantization)
    if internals.online_quantization_reaches_experts(config):
        raise InputError(
            "--quantization-config with `moe` or `targets` competes with fp4_moe for the experts. Keep only "
            """`linear` there, and choose activations with --additional-config '{"fp4_moe": {...}}'."""
        )
    if quantization is not None:
        internals.become_native_config(config, quantization, model, hf_config, revision)
    hooks = _Hooks(config, declaration, internals.named_all2all_backend())
    config.get_quant_method = hooks.get_quant_method
    if hf_config.model_type in vllm_stacked_experts.MODEL_TYPES:
        config.get_checkpoint_weight_mapper = functools.partial(hooks.get_diverting_mapper, hf_config.model_type)


@dataclass(eq=False)
class _Hooks:
    """Its methods replace the config's own. They must pickle, since vLLM spawns its workers."""

    config: Any
    declaration: Declaration
    all2all_backend: str | None

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        def native() -> Any:
            return type(self.config).get_quant_method(self.config, layer, prefix)

        if not isinstance(layer, RoutedExperts):
            return native()
        startup.watch_the_load()
        if self.declaration.dialect is None or internals.is_fp4_method(native):
            return Fp4MoeMethod(layer.moe_config, self.declaration, self.all2all_backend)
        logger.info("fp4_moe leaves %s to vLLM: the config does not declare it as FP4.", prefix)
        return native()

    def get_diverting_mapper(self, model_type: str) -> Any:
        deliver = functools.partial(deliver_stacked, self.config)
        return internals.weight_mapper(
            self.config, functools.partial(vllm_stacked_experts.divert_experts, model_type, deliver)
        )
