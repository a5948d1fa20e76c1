"""Giving the routed experts to the plugin, and every other layer to vLLM's own method for the checkpoint."""

import functools
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from fp4_moe_patches import vllm_stacked_experts
from fp4_moe_plugin.checkpoint.config import declaration_of
from fp4_moe_plugin.checkpoint.files import needs_side_file
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.serving.cpu import is_switched_on
from fp4_moe_plugin.serving.vllm import host, internals, startup
from fp4_moe_plugin.serving.vllm.method import Fp4MoeMethod, Takeover, deliver_stacked

logger = init_logger("vllm.fp4_moe")


def take_over(config: Any, model: str, hf_config: Any, revision: str | None) -> None:
    """Change an `Fp4MoeConfig`, in place, into vLLM's own config for `model`, less the routed experts."""
    quantization = config.quantization
    if quantization is not None and needs_side_file(quantization):
        quantization = quantization | internals.side_file(model, revision)
    declaration = declaration_of(hf_config.to_dict(), quantization)
    if internals.online_quantization_reaches_experts(config):
        raise InputError(
            "--quantization-config with `moe` or `targets` competes with fp4_moe for the experts. Keep only "
            """`linear` there, and choose activations with --additional-config '{"fp4_moe": {...}}'."""
        )
    host.break_graphs_at_host_layers()
    if quantization is not None:
        internals.become_native_config(config, quantization, model, hf_config, revision)
        internals.keep_nvfp4_fusions()
    config.fp4_moe = Takeover(
        declaration=declaration,
        model_type=hf_config.model_type,
        all2all_backend=internals.named_all2all_backend(),
        decodes=quantization if is_switched_on() else None,
    )
    config.__class__ = _taken_over(config.__class__)


@functools.cache
def _taken_over(native: Any) -> type:
    """A subclass of one of vLLM's configs, under the same name.

    Model code copies configs and edits the copies, so the changes must be methods, which see the copy that is asked.
    """
    startup.check_every_load()  # here, since each process that makes or unpickles such a config comes this way

    class TakenOver(native):
        def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
            native_method = functools.partial(super().get_quant_method, layer, prefix)
            takeover = self.fp4_moe
            if takeover.decodes and isinstance(layer, LinearBase):
                return UnquantizedLinearMethod()
            if takeover.decodes and isinstance(layer, VocabParallelEmbedding):
                return None
            if not isinstance(layer, RoutedExperts):
                return native_method()
            if takeover.declaration.dialect is None or internals.is_fp4_method(native_method):
                return Fp4MoeMethod(layer.moe_config, takeover)
            logger.info("fp4_moe leaves %s to vLLM: the config does not declare it as FP4.", prefix)
            return UnquantizedFusedMoEMethod(layer.moe_config) if takeover.decodes else native_method()

        def get_checkpoint_weight_mapper(self) -> Any:
            mapper = super().get_checkpoint_weight_mapper()
            takeover = self.fp4_moe
            if takeover.model_type not in vllm_stacked_experts.MODEL_TYPES:
                return mapper
            deliver = functools.partial(deliver_stacked, takeover)
            divert = functools.partial(vllm_stacked_experts.divert_experts, takeover.model_type, deliver)
            return internals.then_transform(mapper, divert)

        def __reduce__(self) -> tuple[Any, ...]:
            """vLLM pickles its config for the workers that it spawns."""
            return _empty_config, (native,), vars(self)

    TakenOver.__name__ = native.__name__
    return TakenOver


def _empty_config(native: type) -> Any:
    return object.__new__(_taken_over(native))
