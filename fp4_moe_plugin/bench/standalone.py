"""One of vLLM's MoE layers outside any model or engine, for benchmarks."""

import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from vllm import envs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.platforms import current_platform
from vllm.utils import flashinfer
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

from fp4_moe_kernels import ExpertWeights
from fp4_moe_plugin.bench.shapes import Shape
from fp4_moe_plugin.bench.weights import MODELOPT, modelopt_tensors
from fp4_moe_plugin.serving.vllm.config import Fp4MoeConfig
from fp4_moe_plugin.serving.vllm.method import deliver_stacked

_PREFIX = "model.layers.0.mlp.experts"
_LARGEST_GRAPH = 512  # tokens; a server's default


@dataclass(frozen=True)
class StandaloneLayer:
    """vLLM's `MoERunner`, loaded and ready. Its calls take and give BF16 [tokens, `width`]."""

    runner: Any

    @property
    def experts(self) -> Any:
        return self.runner.routed_experts

    @property
    def width(self) -> int:
        """The hidden size, with any padding that the backend needs."""
        return self.experts.moe_config.hidden_dim

    @property
    def kernel(self) -> str:
        if hasattr(self.experts, "fp4_experts"):
            ours = self.experts.fp4_experts
            return f"{ours.kernel}, activations {ours.activations}"
        method = self.experts.quant_method
        return (getattr(method, "experts_cls", None) or type(method)).__name__

    def from_logits(self, x: Tensor, logits: Tensor) -> Tensor:
        """Top-k and experts, as a server runs them: in one kernel of a monolithic backend, or after vLLM's router."""
        _shared, routed = self.runner._apply_quant_method(x, logits, shared_experts_input=None)
        return routed

    def from_routed(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        """The experts alone. A monolithic backend cannot be called so."""
        return self.experts.forward_modular(x, topk_weights, topk_ids)


def warm_up(largest_batch: Callable[[], object], max_tokens: int) -> None:
    """Run the largest batch as vLLM's `kernel_warmup` does, with FlashInfer's autotuner on wherever a server has it on.

    The choices stay in this process. They are not saved, so a benchmark never changes what a server picks.
    """
    if not (current_platform.has_device_capability(90) and flashinfer.has_flashinfer()):
        largest_batch()
        return
    buckets = flashinfer.flashinfer_get_hybrid_num_tokens_buckets(max_tokens)
    skipped = set(envs.VLLM_FLASHINFER_AUTOTUNE_SKIP_OPS or ()) or None
    with flashinfer.autotune(tune_mode=True, tuning_buckets=buckets, round_up=True, skip_ops=skipped):
        largest_batch()


@functools.cache
def start_single_rank(device: torch.device) -> tempfile.TemporaryDirectory[str]:
    """The folder of the rendezvous lives as long as the cache does."""
    if device.type == "cpu":
        from fp4_moe_plugin.serving.vllm.cpu.worker import replace_compiled_operations

        replace_compiled_operations()
    folder = tempfile.TemporaryDirectory()
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(1, 0, f"file://{folder.name}/rendezvous", 0, "gloo")
        initialize_model_parallel(1, 1)
    init_workspace_manager(device)
    return folder


@contextmanager
def moe_layer(
    shape: Shape, weights: ExpertWeights, backend: str, max_tokens: int, options: Mapping[str, str] | None = None
) -> Iterator[StandaloneLayer]:
    """`backend` is `fp4_moe-<activations>` or one of vLLM's. `options` are the plugin's other ones."""
    start_single_rank(weights.device)
    config = VllmConfig()
    is_ours = backend.startswith("fp4_moe-")
    config.scheduler_config.max_num_batched_tokens = max_tokens
    config.compilation_config.max_cudagraph_capture_size = _LARGEST_GRAPH  # some backends tune for graphs only if set
    if is_ours:
        config.additional_config = {"fp4_moe": {"activations": backend.removeprefix("fp4_moe-"), **(options or {})}}
        quantization = Fp4MoeConfig({"quant_method": "mxfp4"} if shape.is_gpt_oss else MODELOPT)
        quantization.maybe_update_config("", AutoConfig.for_model("gpt_oss" if shape.is_gpt_oss else "qwen3_moe"))
    else:
        config.kernel_config.moe_backend = backend
        quantization = GptOssMxfp4Config() if shape.is_gpt_oss else ModelOptNvFp4Config.from_config(MODELOPT)
    form = {"has_bias": True, "activation": "swigluoai"} if shape.is_gpt_oss else {"activation": shape.activation}
    names = {} if shape.gated else {"ckpt_names": ("up_proj", "down_proj", None)}
    with set_current_vllm_config(config), torch.inference_mode():
        with set_default_torch_dtype(torch.bfloat16):
            with weights.device:
                runner = FusedMoEFactory(
                    shape.experts,
                    shape.top_k,
                    shape.hidden,
                    shape.intermediate,
                    params_dtype=torch.bfloat16,
                    quant_config=quantization,
                    prefix=_PREFIX,
                    **form,
                    **names,
                )
            layer = runner.routed_experts
            if shape.is_gpt_oss:
                _load_gpt_oss(layer, weights, is_ours)
            else:
                list(layer.load_weights(modelopt_tensors(weights)))
            layer.quant_method.process_weights_after_loading(layer)
            layer._ensure_moe_quant_config_init()
        with set_forward_context(None, config):
            yield StandaloneLayer(runner)


def _load_gpt_oss(layer: Any, weights: ExpertWeights, is_ours: bool) -> None:
    for stored, stem, parts in (
        ("gate_up_proj", "w13", (weights.gate, weights.up)),
        ("down_proj", "w2", (weights.down,)),
    ):
        for field, suffix, name in (("codes", "blocks", "weight"), ("scales", "scales", "weight_scale"), ("bias",) * 3):
            tensor = torch.stack([getattr(part, field) for part in parts], 2).flatten(1, 2)
            if is_ours:
                deliver_stacked(
                    layer.quant_method.takeover,
                    f"{_PREFIX}.{stored}_{suffix}",
                    tensor,
                    transposed=False,
                    interleaved=True,
                )
            else:
                parameter = getattr(layer, f"{stem}_{name}")
                parameter.weight_loader(parameter, tensor, f"{stem}_{name}", shard_id=None, expert_id=None)
