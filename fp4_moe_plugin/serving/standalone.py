"""One of vLLM's MoE layers outside any model or engine, for benchmarks."""

import functools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

from fp4_moe_kernels import ExpertWeights
from fp4_moe_plugin.bench.shapes import Shape
from fp4_moe_plugin.serving.config import Fp4MoeConfig
from fp4_moe_plugin.serving.method import deliver_stacked

_PREFIX = "model.layers.0.mlp.experts"
_MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}


@functools.cache
def start_single_rank(device: torch.device) -> tempfile.TemporaryDirectory[str]:
    """The folder of the rendezvous lives as long as the cache does."""
    if device.type == "cpu":
        from fp4_moe_plugin.serving.cpu.worker import replace_compiled_operations

        replace_compiled_operations()
    folder = tempfile.TemporaryDirectory()
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(1, 0, f"file://{folder.name}/rendezvous", 0, "gloo")
        initialize_model_parallel(1, 1)
    init_workspace_manager(device)
    return folder


@contextmanager
def moe_layer(shape: Shape, weights: ExpertWeights, backend: str, max_tokens: int) -> Iterator[Any]:
    """The routed experts, loaded and ready. `backend` is `fp4_moe-<activations>` or one of vLLM's."""
    start_single_rank(weights.device)
    config, is_ours = VllmConfig(), backend.startswith("fp4_moe-")
    config.scheduler_config.max_num_batched_tokens = max_tokens
    if is_ours:
        config.additional_config = {"fp4_moe": {"activations": backend.removeprefix("fp4_moe-")}}
        quantization = Fp4MoeConfig({"quant_method": "mxfp4"} if shape.is_gpt_oss else _MODELOPT)
        quantization.maybe_update_config("", AutoConfig.for_model("gpt_oss" if shape.is_gpt_oss else "qwen3_moe"))
    else:
        config.kernel_config.moe_backend = backend
        quantization = GptOssMxfp4Config() if shape.is_gpt_oss else ModelOptNvFp4Config.from_config(_MODELOPT)
    form = {"has_bias": True, "activation": "swigluoai"} if shape.is_gpt_oss else {"activation": shape.activation}
    names = {} if shape.gated else {"ckpt_names": ("up_proj", "down_proj", None)}
    with set_current_vllm_config(config), torch.inference_mode():
        with set_default_torch_dtype(torch.bfloat16):
            with weights.device:
                layer = FusedMoEFactory(
                    shape.experts, shape.top_k, shape.hidden, shape.intermediate, params_dtype=torch.bfloat16,
                    quant_config=quantization, prefix=_PREFIX, **form, **names,
                ).routed_experts  # fmt: skip
            if shape.is_gpt_oss:
                _load_gpt_oss(layer, weights, is_ours)
            else:
                list(layer.load_weights(_modelopt_tensors(weights)))
            layer.quant_method.process_weights_after_loading(layer)
            layer._ensure_moe_quant_config_init()
        with set_forward_context(None, config):
            yield layer


def _modelopt_tensors(weights: ExpertWeights) -> Iterator[tuple[str, Tensor]]:
    assert weights.input_scales is not None
    for name, part in weights.projections.items():
        for expert in range(weights.num_experts):
            yield f"{expert}.{name}_proj.weight", part.codes[expert]
            yield f"{expert}.{name}_proj.weight_scale", part.scales[expert].view(torch.float8_e4m3fn)
            yield f"{expert}.{name}_proj.weight_scale_2", part.global_scales[expert]
            yield f"{expert}.{name}_proj.input_scale", weights.input_scales[int(name == "down")].reciprocal()


def _load_gpt_oss(layer: Any, weights: ExpertWeights, is_ours: bool) -> None:
    for stored, stem, parts in (
        ("gate_up_proj", "w13", (weights.gate, weights.up)),
        ("down_proj", "w2", (weights.down,)),
    ):
        for field, suffix, name in (("codes", "blocks", "weight"), ("scales", "scales", "weight_scale"), ("bias",) * 3):
            tensor = torch.stack([getattr(part, field) for part in parts], 2).flatten(1, 2)
            if is_ours:
                deliver_stacked(layer.quant_config, f"{_PREFIX}.{stored}_{suffix}", tensor, False, True)
            else:
                parameter = getattr(layer, f"{stem}_{name}")
                parameter.weight_loader(parameter, tensor, f"{stem}_{name}", shard_id=None, expert_id=None)
