"""Reading vLLM's configs, layers and process groups, where it publishes no interface.

`layer` is its `RoutedExperts` module, `moe_config` a `FusedMoEConfig`, and `config` a `QuantizationConfig`.
"""

import copy
import functools
import re
import traceback
from collections.abc import Callable
from typing import Any, get_args

from vllm.config import ModelConfig
from vllm.distributed import get_dp_group, get_ep_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.quantization import QuantizationMethods, get_quantization_config
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.models.utils import WeightsMapper
from vllm.transformers_utils.config import get_hf_file_to_dict

from fp4_moe_kernels import SWIGLU_OAI, Activation
from fp4_moe_kernels.exchange.ranks import AllToAll
from fp4_moe_plugin.checkpoint.dialects.base import Json
from fp4_moe_plugin.checkpoint.layout import LayerLayout
from fp4_moe_plugin.errors import CheckpointError
from fp4_moe_plugin.loading.share import Share
from fp4_moe_plugin.serving.vllm.config import NAME

# The configs that may claim an FP4 checkpoint under another name than its own, in the order that vLLM asks them.
# vLLM's list is local to `ModelConfig._verify_quantization`, so a test holds this one against it.
OVERRIDING_CONFIGS = (
    "inc",
    "modelopt_fp4",
    "modelopt_mxfp8",
    "mxfp8",
    "modelopt_mixed",
    "mxfp4",
    "gpt_oss_mxfp4",
    "deepseek_v4_fp8",
)


def native_name(quantization: Json, hf_config: Any) -> str:
    """The quantization method that vLLM picks without the flag, for a config.json's `quantization_config`."""
    for name in OVERRIDING_CONFIGS:
        if claim := get_quantization_config(name).override_quantization_method(quantization, None, hf_config=hf_config):
            return claim
    return quantization["quant_method"]


def become_native_config(config: Any, quantization: Json, model: str, hf_config: Any, revision: str | None) -> None:
    """Turn `config` into the object that vLLM builds for this checkpoint without the flag.

    Model files test the config's class and name, so a wrapper would not do. It is changed in place because
    the choice needs `hf_config`, which vLLM passes only once the object exists.
    """
    name = native_name(quantization, hf_config)
    if name not in get_args(QuantizationMethods):
        raise CheckpointError(f"vLLM knows no quant_method {name!r}. Restore the model's own quantization config.")
    native = get_quantization_config(name).from_config(quantization)
    native.online_quantization_config = config.online_quantization_config
    config.__class__ = type(native)
    config.__dict__ = vars(native)
    config.maybe_update_config(model, hf_config=hf_config, revision=revision)


@functools.cache
def keep_nvfp4_fusions() -> None:
    """vLLM fuses the other layers' activation and NVFP4 quantizer only if the method has one of its own names."""
    is_nvfp4 = ModelConfig.is_nvfp4_quantized

    def is_nvfp4_without_the_flag(model_config: Any) -> bool:
        quantization = model_config.model_arch_config.quantization_config
        if model_config.quantization == NAME and quantization and "quant_method" in quantization:
            model_config = copy.copy(model_config)
            model_config.quantization = native_name(quantization, model_config.hf_config)
        return is_nvfp4(model_config)

    ModelConfig.is_nvfp4_quantized = is_nvfp4_without_the_flag


def side_file(model: str, revision: str | None) -> Json:
    """ModelOpt's hf_quant_config.json, from a folder or the Hub; empty if there is none."""
    return get_hf_file_to_dict("hf_quant_config.json", model, revision) or {}


def online_quantization_reaches_experts(config: Any) -> bool:
    """Whether the user's --quantization-config may apply to the routed experts."""
    online = config.online_quantization_config
    return online is not None and bool(online.args.moe or online.args.targets)


def is_fp4_method(build_method: Callable[[], Any]) -> bool:
    """Whether the method that vLLM would give a layer is for FP4. So its ignore lists and name mappers apply."""
    with skip_checkpoint_backend_selection():
        class_name = type(build_method()).__name__
    return re.search("fp4|ocp_mx", class_name, re.IGNORECASE) is not None


def then_transform(mapper: Any, transform: Callable[[Any], Any]) -> Any:
    """A `WeightsMapper` that applies `mapper`, and then `transform` to the stream of (checkpoint name, tensor)."""
    return mapper | WeightsMapper(weights_transforms=[transform])


def stored_intermediate(moe_config: Any) -> int:
    """The checkpoint's intermediate size. Some models pad it, so that each of many ranks has enough."""
    return moe_config.intermediate_size_per_partition_unpadded * moe_config.tp_size


def layout_of(layer: Any) -> LayerLayout:
    moe_config = layer.moe_config
    up_name = layer.ckpt_up_proj_name or layer.ckpt_gate_proj_name  # with no gate, vLLM names up in its place
    return LayerLayout(
        name=layer.layer_name,
        num_experts=moe_config.num_logical_experts,
        hidden=moe_config.hidden_dim,
        intermediate=stored_intermediate(moe_config),
        gated=moe_config.is_act_and_mul,
        spelling=(layer.ckpt_gate_proj_name, up_name, layer.ckpt_down_proj_name),
        biased=moe_config.has_bias,
    )


def share_of(layer: Any) -> Share:
    moe_config = layer.moe_config
    if layer.expert_map is None:
        expert_map = list(range(moe_config.num_experts))
    else:
        expert_map = layer.expert_map[: moe_config.num_experts].tolist()
    return Share(expert_map=expert_map, tp_rank=moe_config.tp_rank, tp_size=moe_config.tp_size)


def activation_of(moe_config: Any) -> Activation:
    """The function between the GEMMs, from vLLM's `MoEActivation` and its settings."""
    name = moe_config.activation.value
    limit = moe_config.swiglu_limit
    if name == "swigluoai":
        return SWIGLU_OAI
    if name == "swigluoai_uninterleave":
        return Activation(alpha=moe_config.swiglu_alpha or 1.0, beta=moe_config.swiglu_beta or 0.0, limit=limit)
    if name == "swiglustep":
        return Activation("silu_step", limit=limit or 7.0)
    if name == "situ":
        return Activation(name, gate_cap=moe_config.activation_situ_beta, up_cap=moe_config.activation_situ_linear_beta)
    if name == "silu":
        return Activation(name, gated=moe_config.is_act_and_mul, limit=limit)
    return Activation(name.removesuffix("_no_mul"), gated=moe_config.is_act_and_mul)


def interleaves_gate_and_up(moe_config: Any) -> bool:
    """Whether gate and up alternate in vLLM's fused tensors, as in gpt-oss's, instead of filling a half each."""
    return moe_config.activation.value == "swigluoai"


def named_all2all_backend() -> str | None:
    """The user's --all2all-backend, or None if there was none. It works only while vLLM builds its config.

    `ParallelConfig` turns "auto" into "allgather_reducescatter" and keeps no record that it did. But the first asks
    for the plugin's exchange, and the second for vLLM's. Only `EngineArgs` still tells them apart, and no hook is
    given those, so they are found on the stack. Patching that class would touch servers that do not use the plugin.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "create_engine_config":
            backend = frame.f_locals["self"].all2all_backend
            return None if backend == "auto" else backend
    return None


def exchange_group(moe_config: Any) -> Any:
    """The `GroupCoordinator` of the ranks that exchange tokens with this one.

    Unless the layer is sequence-parallel, the ranks of a tensor-parallel group hold the same tokens. Each then
    exchanges with its own data-parallel peers only, and vLLM sums the results across the group.
    """
    return get_ep_group() if moe_config.is_sequence_parallel else get_dp_group()


def token_counts() -> list[int]:
    """The tokens of each rank of the exchange group in this step, as vLLM's own all-gather gets them on the host."""
    return get_forward_context().dp_metadata.get_chunk_sizes_across_dp_rank()


def capturable_all_to_all(group: Any) -> AllToAll | None:
    """An all-to-all on vLLM's own binding of NCCL, which it captures in CUDA graphs; None if the group has none."""
    nccl = getattr(group.device_communicator, "pynccl_comm", None)
    if nccl is None or nccl.disabled:
        return None
    return nccl.all_to_all_single
