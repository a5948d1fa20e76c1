"""LoRA adapters for the tiny checkpoints, each beside the decoded model with the adapter merged in."""

import json
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file

from support import engine
from support.checkpoints import edited, load

RANK = 4
ALPHA = 12
STACKED = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
_SIZE = 0.05  # of the matrices' values. An adapter then changes its weights by about half


@dataclass(frozen=True)
class Adapter:
    folder: Path
    merged: Path


def decoded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


def stacked_adapter(model, root, seed, parameters=STACKED, modules=("q_proj",), **settings):
    """Written and merged by PEFT itself."""
    import peft

    config = peft.LoraConfig(
        r=RANK, lora_alpha=ALPHA, target_modules=list(modules), target_parameters=list(parameters), **settings
    )
    adapted = peft.get_peft_model(decoded(model.twin), config)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data = _random(parameter.shape, generator)
    adapted.save_pretrained(root / "adapter")
    adapted.merge_and_unload().save_pretrained(root / "merged")
    return Adapter(root / "adapter", root / "merged")


def per_expert_adapter(model, root, seed, trained=lambda name: ".experts." in name):
    """As PEFT writes it for a model whose experts are modules. `trained` picks weights by their names."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    merged = {}
    for name, weight in load(model.twin)[1].items():
        if trained(name):
            lora_a = _random((RANK, weight.shape[1]), generator)
            lora_b = _random((weight.shape[0], RANK), generator)
            module = "base_model.model." + name.removesuffix(".weight")
            tensors |= {f"{module}.lora_A.weight": lora_a, f"{module}.lora_B.weight": lora_b}
            merged[name] = weight.float() + ALPHA / RANK * lora_b @ lora_a
    return Adapter(save_adapter(root / "adapter", tensors), edited(model.twin, root / "merged", merged))


def save_adapter(folder, tensors):
    folder.mkdir(parents=True)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "adapter_model.safetensors")
    return folder


def _random(shape, generator):
    return (_SIZE * torch.randn(shape, generator=generator)).bfloat16().float()


def run_adapted_layers(folder, adapters, adapter_of_token, batch, arguments, gpu_kernels=False):
    """In the `engine` fixture: each MoE layer's output, or why an adapter is refused.

    adapters: their folders. adapter_of_token: numbers that count them from 1, with 0 for none.
    gpu_kernels: vLLM's Triton kernels compute the deltas, in the interpreter.
    """
    with engine.loaded(folder, enable_lora=True, max_loras=4, **arguments) as (config, model):
        from vllm.lora.layers import LoRAMapping
        from vllm.lora.request import LoRARequest
        from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
        from vllm.platforms import current_platform
        from vllm.v1.worker.workspace import init_workspace_manager

        init_workspace_manager(torch.device("cpu"))
        punica = "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU"
        if not gpu_kernels:
            punica = current_platform.get_punica_wrapper()
        manager = LRUCacheWorkerLoRAManager(config, torch.device("cpu"), model.embedding_modules)
        with mock.patch.object(type(current_platform), "get_punica_wrapper", return_value=punica):
            manager.create_lora_manager(model, config)
        requests = {LoRARequest(str(number), number, str(path)) for number, path in enumerate(adapters, start=1)}
        try:
            manager.set_active_adapters(requests, LoRAMapping(adapter_of_token, adapter_of_token, is_prefill=True))
        except ValueError as error:
            return str(error)
        with mock.patch.object(torch.accelerator, "current_device_index", return_value=0):
            return [layer.forward_modular(*batch) for layer in engine.expert_layers(model)]


def lora_conflict(settings):
    """Why LoRA on the experts is refused under these parallel settings, or None."""
    from types import SimpleNamespace

    engine.start()
    from fp4_moe_plugin.loading.options import Options
    from fp4_moe_plugin.serving.vllm.lora import refuse_conflicts

    sound = {"num_experts": 8, "ep_size": 2, "pcp_size": 1, "is_sequence_parallel": False, "in_dtype": torch.bfloat16}
    config = SimpleNamespace(lora_config=SimpleNamespace(lora_dtype=torch.bfloat16))
    options = Options(dispatch=settings.get("dispatch", "auto"))
    try:
        return refuse_conflicts(config, SimpleNamespace(**sound | settings), options)
    except ValueError as error:
        return str(error)
