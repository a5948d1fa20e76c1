"""What the CPU platform changes in SGLang, beyond what a platform may."""

import os
import tempfile
import uuid
from pathlib import Path
from typing import Any

import torch
from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.layers.rotary_embedding.factory import get_rope
from sglang.srt.runtime_context import get_parallel

from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.serving.sglang.cpu.torch_platform import ATTENTION
from fp4_moe_plugin.serving.sglang.flags import Step
from fp4_moe_plugin.serving.sglang.patching import Original, wrap

_SOURCE = "fp4_moe_cpu"
_SERVER_ID = "FP4_MOE_SERVER_ID"  # in the environment, so that the ranks inherit it
_DEFAULTS = {
    "device": "cpu",
    "attention_backend": ATTENTION,
    "max_total_tokens": 16384,  # of the KV cache, which would otherwise take most of the RAM
    "max_running_requests": 64,
}


def install() -> None:
    QUANTIZATION_METHODS["mxfp4"] = Mxfp4Config  # SGLang knows gpt-oss's method only on its own platforms
    register_attention_backend(ATTENTION)(_attention_backend)
    register_resolution_hook("handle_missing_default_values")(_set_defaults)
    register_resolution_hook("handle_model_specific_adjustments")(_allow_sinks)
    wrap(
        {
            # It pads the model's sizes for kernels that are not here.
            "configs.update_config.adjust_config_with_unaligned_cpu_tp": lambda _, model_config, *sizes: model_config,
            "layers.rotary_embedding.factory.get_rope_cpu": _any_rope,
            "distributed.bootstrap._bind_threads_if_cpu": lambda _, device: None,  # it allows one rank to a NUMA node
            "distributed.bootstrap._init_cpu_threads_env": _share_the_cores,
            "distributed.bootstrap._resolve_dist_init_method": _meet_in_a_file,
        }
    )


def _attention_backend(runner: Any) -> Any:
    from fp4_moe_plugin.serving.sglang.cpu import attention

    return attention.start(runner)


def _any_rope(_original: Original, *arguments: Any) -> Any:
    """SGLang's version for a CPU takes only DeepSeek's scaled form. The last argument is the device."""
    return get_rope(*arguments[:-1])


def _set_defaults(server_args: Any, step: Step) -> None:
    for field in ("attention_backend", "prefill_attention_backend", "decode_attention_backend"):
        if getattr(server_args, field) not in (None, ATTENTION):
            raise InputError(f"On a CPU the only attention backend is {ATTENTION}. Drop --{field.replace('_', '-')}.")
    if server_args.kv_cache_dtype not in ("auto", "bf16", "bfloat16"):
        raise InputError("On a CPU the KV cache stays in 16 bits. Drop --kv-cache-dtype.")
    os.environ[_SERVER_ID] = uuid.uuid4().hex
    unset = {field: value for field, value in _DEFAULTS.items() if getattr(server_args, field) is None}
    declare_resolution(server_args, _SOURCE, disable_overlap_schedule=True, disable_hybrid_swa_memory=True, **unset)
    step(server_args)


def _allow_sinks(server_args: Any, step: Step) -> None:
    """This step holds gpt-oss's attention backend against a list of those that have sinks, as the plugin's does."""
    if model_config_of(server_args).hf_config.model_type == "gpt_oss":
        declare_resolution(server_args, _SOURCE, attention_backend="intel_amx")
    step(server_args)
    declare_resolution(server_args, _SOURCE, attention_backend=ATTENTION)


def _share_the_cores(_original: Original, **_settings: Any) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        parallel = get_parallel()
        ranks = parallel.dp_size * parallel.tp_size * parallel.pp_size
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))


def _meet_in_a_file(original: Original, dist_port: int) -> str:
    """PyTorch's TCP store would listen on every interface."""
    if get_parallel().dist_init_addr:
        return original(dist_port=dist_port)
    return Path(tempfile.gettempdir(), f"fp4-moe-{os.environ[_SERVER_ID]}-{dist_port}").as_uri()
