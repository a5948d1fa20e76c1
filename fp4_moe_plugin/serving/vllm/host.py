"""The option `host_layers`: MoE layers whose experts stay in the host's memory and run on its CPU.

A CUDA graph cannot hold work on the CPU, so vLLM's graphs are made to break around each such layer.
"""

import functools
import os
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.platforms import current_platform

from fp4_moe_kernels import Fp4Experts
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.loading.options import Options
from fp4_moe_plugin.serving.vllm.config import NAME


class HostCall:
    """Calls one layer's experts on the CPU, for tokens that are on the GPU."""

    def __init__(self, expert_map: Tensor | None) -> None:
        from fp4_moe_kernels.backends.cpu.team import GOVERNOR  # a server with no host layer need not import Numba

        self.expert_map = None if expert_map is None else expert_map.cpu()
        # vLLM gives a worker its share of the cores while it loads, and then turns PyTorch down to one thread.
        GOVERNOR.team_size = GOVERNOR.team_size or torch.get_num_threads()

    def __call__(self, experts: Fp4Experts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        """The arguments and the result are those of `Fp4Experts.forward`."""
        out = torch.empty_like(x)  # the next piece of a graph reads it, so it is allocated in this piece
        self._run(experts, x, topk_weights, topk_ids, out)
        return out

    @eager_break_during_capture
    def _run(self, experts: Fp4Experts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, out: Tensor) -> None:
        topk_weights = topk_weights.to("cpu", non_blocking=True)
        topk_ids = topk_ids.to("cpu", non_blocking=True)
        x = x.cpu()  # this waits for all three
        out.copy_(experts.forward(x, topk_weights, topk_ids, self.expert_map))


def refuse_conflicts(config: Any) -> None:
    """`config` is the `VllmConfig` of a server with host layers."""
    if config.parallel_config.enable_eplb:
        conflict = "--enable-eplb would move experts between GPUs"
    elif config.lora_config is not None:
        conflict = "--enable-lora would need its adapters on the CPU"
    elif config.parallel_config.use_ubatching:
        conflict = "overlapping two batches needs whole CUDA graphs"
    else:
        return
    raise InputError(f"fp4_moe cannot keep layers on the host: {conflict}. Drop that option, or host_layers.")


@functools.cache
def break_graphs_at_host_layers() -> None:
    """From now on in this process, a config with host layers gets CUDA graphs in pieces, in place of torch.compile."""
    choose = VllmConfig._maybe_enable_breakable_cudagraph

    @functools.wraps(choose)
    def choose_for_host_layers(config: Any) -> bool:
        is_enabled = choose(config)
        compilation = config.compilation_config
        if not _has_host_layers(config) or compilation.cudagraph_mode == CUDAGraphMode.NONE:
            return is_enabled
        if envs.is_set("VLLM_USE_BREAKABLE_CUDAGRAPH") and not is_enabled:
            compilation.cudagraph_mode = CUDAGraphMode.NONE
            return False
        compilation.use_breakable_cudagraph = True
        compilation.mode = CompilationMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.PIECEWISE
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"  # a piece cannot end while a second stream runs
        return True

    VllmConfig._maybe_enable_breakable_cudagraph = choose_for_host_layers


def _has_host_layers(config: Any) -> bool:
    is_ours = config.model_config is not None and config.model_config.quantization == NAME
    if not is_ours or not current_platform.is_cuda_alike():
        return False
    return Options.from_additional_config(config.additional_config).num_host_layers > 0
