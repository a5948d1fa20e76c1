"""Each use of what vLLM 0.36 does not publish as an interface. Check these first when vLLM moves on."""

import copy
import functools
import re
import traceback
from collections.abc import Callable
from typing import Any, get_args

import torch
from vllm.config import ModelConfig
from vllm.distributed import get_dp_group, get_ep_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.quantization import QuantizationMethods, get_quantization_config
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.model_loader.reload.trace import TraceTensor
from vllm.model_executor.models.utils import WeightsMapper
from vllm.transformers_utils.config import get_hf_file_to_dict

from fp4_moe_kernels import SWIGLU_OAI, Activation
from fp4_moe_plugin.checkpoint.config import SUFFIXES
from fp4_moe_plugin.checkpoint.dialects.base import Json, Role
from fp4_moe_plugin.errors import CheckpointError, InputError
from fp4_moe_plugin.loading.collector import LayerLayout, Share
from fp4_moe_plugin.serving.vllm.config import NAME

# The configs that may claim an FP4 checkpoint under another name, in the order that vLLM asks them.
_OVERRIDES = (
    *("inc", "modelopt_fp4", "modelopt_mxfp8", "mxfp8", "modelopt_mixed"),
    *("mxfp4", "gpt_oss_mxfp4", "deepseek_v4_fp8"),
)
# Tensors that the plugin cannot honour get a parameter too, or some model loaders would skip them silently.
_SUFFIXES = (*SUFFIXES, "pre_quant_scale", "weight_zero_point")


def native_name(quantization: Json, hf_config: Any) -> str:
    """The quantization method that vLLM picks for this checkpoint without the flag."""
    claims = (
        get_quantization_config(name).override_quantization_method(quantization, None, hf_config=hf_config)
        for name in _OVERRIDES
    )
    return next(filter(None, claims), quantization["quant_method"])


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
    config.__class__, config.__dict__ = type(native), vars(native)
    config.maybe_update_config(model, hf_config=hf_config, revision=revision)


@functools.cache
def keep_nvfp4_fusions() -> None:
    """vLLM fuses the other layers' activation and NVFP4 quantizer only if the method has one of its own names."""
    is_nvfp4 = ModelConfig.is_nvfp4_quantized

    def as_without_the_flag(self: Any) -> bool:
        quantization = self.model_arch_config.quantization_config
        if self.quantization == NAME and quantization and "quant_method" in quantization:
            self = copy.copy(self)
            self.quantization = native_name(quantization, self.hf_config)
        return is_nvfp4(self)

    ModelConfig.is_nvfp4_quantized = as_without_the_flag


def side_file(model: str, revision: str | None) -> Json:
    return get_hf_file_to_dict("hf_quant_config.json", model, revision) or {}


def online_quantization_reaches_experts(config: Any) -> bool:
    online = config.online_quantization_config
    return online is not None and bool(online.args.moe or online.args.targets)


def is_fp4_method(build: Callable[[], Any]) -> bool:
    """Ask vLLM which method it would use, so that its ignore lists and name mappers apply."""
    with skip_checkpoint_backend_selection():
        return re.search(r"(?i)fp4|ocp_mx", type(build()).__name__) is not None


def then_transform(mapper: Any, transform: Callable[[Any], Any]) -> Any:
    """`mapper`, and then `transform` on the stream of (checkpoint name, tensor)."""
    return mapper | WeightsMapper(weights_transforms=[transform])


def stored_intermediate(moe: Any) -> int:
    """The checkpoint's intermediate size. Some models pad it, so that each of many ranks has enough."""
    return moe.intermediate_size_per_partition_unpadded * moe.tp_size


def layout_of(layer: Any) -> LayerLayout:
    moe = layer.moe_config
    gate, down = layer.ckpt_gate_proj_name, layer.ckpt_down_proj_name
    return LayerLayout(
        layer.layer_name,
        moe.num_logical_experts,
        moe.hidden_dim,
        stored_intermediate(moe),
        moe.is_act_and_mul,
        (gate, layer.ckpt_up_proj_name or gate, down),
        moe.has_bias,
    )


def share_of(layer: Any) -> Share:
    moe = layer.moe_config
    slots = range(moe.num_experts) if layer.expert_map is None else layer.expert_map.tolist()
    return Share(slots[: moe.num_experts], moe.tp_rank, moe.tp_size)


def activation_of(moe: Any) -> Activation:
    name, limit = moe.activation.value, moe.swiglu_limit
    if name == "swigluoai":
        return SWIGLU_OAI
    if name == "swigluoai_uninterleave":
        return Activation(alpha=moe.swiglu_alpha or 1.0, beta=moe.swiglu_beta or 0.0, limit=limit)
    if name == "swiglustep":
        return Activation("silu_step", limit=limit or 7.0)
    if name == "situ":
        return Activation(name, gate_cap=moe.activation_situ_beta, up_cap=moe.activation_situ_linear_beta)
    return Activation(name.removesuffix("_no_mul"), moe.is_act_and_mul, limit=limit if name == "silu" else None)


def add_loading_ports(layer: Any, receive: Callable[[str, int, str, torch.Tensor], bool]) -> None:
    """Have vLLM's model loaders call `receive(projection, expert, suffix, tensor)`.

    They send `experts.N.<projection>.<suffix>` to the `weight_loader` of the parameter `w13_<suffix>` or
    `w2_<suffix>`. These parameters hold nothing, so there is one for each suffix of every dialect.
    """
    moe = layer.moe_config
    projections = {"w1": "gate" if moe.is_act_and_mul else "up", "w3": "up", "w2": "down"}

    def loader_of(suffix: str) -> Callable[..., bool | None]:
        def weight_loader(
            param: Any, loaded_weight: torch.Tensor, weight_name: str, shard_id: str, expert_id: int,
            return_success: bool = False,
        ) -> bool | None:  # fmt: skip
            if shard_id not in projections or moe.activation.value == "swigluoai":
                raise InputError(
                    f"vLLM's code for this model slices {weight_name} in a way that fp4_moe does not follow. "
                    "Leave out --model-impl if you gave it, or serve the model without fp4_moe."
                )
            stack = loaded_weight if loaded_weight.ndim == 3 else [loaded_weight]
            taken = [receive(projections[shard_id], expert_id + i, suffix, t) for i, t in enumerate(stack)]
            return any(taken) if return_success else None

        weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]
        return weight_loader

    for suffix in _SUFFIXES:
        for stem in ("w13", "w2"):
            port = torch.nn.Parameter(torch.empty(0, dtype=torch.uint8), requires_grad=False)
            port.weight_loader = loader_of(suffix)  # type: ignore[attr-defined]
            if suffix in SUFFIXES and SUFFIXES[suffix].role is Role.SCALES:
                port.quant_method = "block"  # type: ignore[attr-defined]  # transposed along with the codes
            layer.register_parameter(f"{stem}_{suffix}", port)


def ask_for_the_data(tensor: torch.Tensor) -> None:
    """A weight transfer first traces the loaders on data-free tensors, to plan plain copies in their place.

    It would never deliver a tensor that nothing read. One that is written by anything but `copy_`, it hands to the
    loaders each time.
    """
    if isinstance(tensor, TraceTensor):
        torch.empty(0, dtype=tensor.dtype, device="cpu").resize_as_(tensor)


def accept_other_ports(model_config: Any) -> None:
    """A direct reload demands the parameters that the start loaded, but 16-bit weights come through other ports.

    It excuses those that sleep preserves, and since ports hold nothing, sleep may as well.
    """
    packed_only = [
        suffix for suffix, meaning in SUFFIXES.items() if suffix != "weight" and meaning.role is not Role.BIAS
    ]
    patterns = [f"*.{stem}_{suffix}" for stem in ("w13", "w2") for suffix in packed_only]
    preserved = model_config.sleep_preserve_parameter_names
    model_config.sleep_preserve_parameter_names = list(dict.fromkeys([*preserved, *patterns]))


def call_after_reload(layer: Any, hook: Callable[[], None]) -> None:
    """Every way of loading or updating weights ends by calling this attribute of each module that has it."""
    layer.process_weights_after_loading = hook


def exempt_from_layerwise_reload(layer: Any) -> None:
    """That reload counts the values copied into parameters, and ours are filled from the ports instead."""
    for module in layer.modules():
        module._skip_layerwise_reload = True


def named_all2all_backend() -> str | None:
    """The user's --all2all-backend, while vLLM builds its config.

    The config replaces "auto" by a backend and forgets that it did, so only the arguments still tell. They are
    found on the stack, since patching `EngineArgs` would touch servers that do not use the plugin.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "create_engine_config":
            backend = frame.f_locals["self"].all2all_backend
            return None if backend == "auto" else backend
    return None


def exchange_group(moe: Any) -> Any:
    """Ranks of one tensor-parallel group hold the same tokens unless the layer is sequence-parallel.

    If they do, each exchanges with its own data-parallel peers only, and vLLM sums the results across the group.
    """
    return get_ep_group() if moe.is_sequence_parallel else get_dp_group()


def largest_batch(moe: Any) -> int:
    """On any rank in this step. The host knows it already."""
    return -(int(get_forward_context().dp_metadata.num_tokens_across_dp_cpu.max()) // -moe.sp_size)


def capturable_all_to_all(group: Any) -> Callable[[torch.Tensor, torch.Tensor], None] | None:
    """vLLM captures its own binding of NCCL in CUDA graphs, and not PyTorch's."""
    nccl = getattr(group.device_communicator, "pynccl_comm", None)
    if nccl is None or nccl.disabled:
        return None

    def all_to_all(output: torch.Tensor, source: torch.Tensor) -> None:
        sizes = [len(source) // group.world_size] * group.world_size
        nccl.all_to_all_single(output, source, sizes, sizes)

    return all_to_all
