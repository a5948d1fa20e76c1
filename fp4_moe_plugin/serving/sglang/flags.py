"""SGLang's flags under `--quantization fp4_moe`: those that are refused, and the defaults that change."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.serving.sglang import NAME

Step = Callable[[Any], None]


class _Limit(NamedTuple):
    """allowed: the values of a flag that the plugin honours. effect: what any other would do."""

    allowed: tuple[Any, ...]
    effect: str


_OFF = (None, False)
_OTHER_KERNELS = "picks other kernels for the experts"
_MOVES_EXPERTS = "moves experts between ranks"
_OFFLOADS = "would not reach the experts"
_OTHER_WEIGHTS = "does not load the checkpoint's own safetensors"
_LORA = "would need LoRA on the experts, which works only in vLLM"

# By the field of `ServerArgs`.
LIMITS = {
    "device": _Limit((None, "cuda", "cpu"), "is neither an NVIDIA GPU nor a CPU"),
    "dtype": _Limit(("auto", "bfloat16", "float16", "half"), "is not a 16-bit type"),
    "model_impl": _Limit(("auto", "sglang"), "runs other code for the model"),
    "moe_runner_backend": _Limit(("auto",), _OTHER_KERNELS),
    "kt_weight_path": _Limit(_OFF, _OTHER_KERNELS),
    "enable_w4a4_mxfp4_megamoe": _Limit(_OFF, _OTHER_KERNELS),
    "enable_fused_moe_sum_all_reduce": _Limit(_OFF, _OTHER_KERNELS),
    "enable_torch_compile": _Limit(_OFF, _OTHER_KERNELS),
    "rl_on_policy_target": _Limit(_OFF, _OTHER_KERNELS),
    "moe_a2a_backend": _Limit((None, "none"), "sends the tokens in another form"),
    "enable_two_batch_overlap": _Limit(_OFF, "needs an all-to-all backend"),
    "enable_single_batch_overlap": _Limit(_OFF, "needs an all-to-all backend"),
    "enforce_shared_experts_fusion": _Limit(_OFF, "makes the shared expert a routed one"),
    "enable_waterfill": _Limit(_OFF, "makes the shared expert a routed one"),
    "enable_eplb": _Limit(_OFF, _MOVES_EXPERTS),
    "ep_num_redundant_experts": _Limit((0,), _MOVES_EXPERTS),
    "init_expert_location": _Limit(("trivial",), _MOVES_EXPERTS),
    "elastic_ep_backend": _Limit((None, "none"), _MOVES_EXPERTS),
    "enable_elastic_expert_backup": _Limit(_OFF, _MOVES_EXPERTS),
    "dwdp_size": _Limit((1,), _MOVES_EXPERTS),
    "enable_lora": _Limit(_OFF, _LORA),
    "lora_paths": _Limit((None, [], {}), _LORA),
    "cpu_offload_gb": _Limit((0,), _OFFLOADS),
    "offload_group_size": _Limit((-1, 0), _OFFLOADS),
    "enable_paged_experts": _Limit(_OFF, _OFFLOADS),
    "enable_memory_saver": _Limit(_OFF, "would discard the kernels' own buffers"),
    "load_format": _Limit(("auto", "safetensors", "fastsafetensors", "instanttensor", "dummy"), _OTHER_WEIGHTS),
    "weight_cache_mode": _Limit(("off",), _OTHER_WEIGHTS),
    "startup_weight_load_mode": _Limit(("serial",), "captures CUDA graphs before the experts are built"),
    "modelopt_quant": _Limit(_OFF, "quantizes the experts another way"),
    "quantize_and_serve": _Limit(_OFF, "quantizes the experts another way"),
}


def install() -> None:
    register_resolution_hook("validate_removed_options")(_check_what_was_asked)
    register_resolution_hook("handle_model_specific_adjustments")(_keep_the_experts)
    register_resolution_hook("validate_training_free_loop")(_check_what_was_chosen)


def _has_flag(server_args: Any) -> bool:
    return str(server_args.quantization).lower() == NAME


def _check_what_was_asked(server_args: Any, step: Step) -> None:
    """The first step of SGLang's resolving of its arguments."""
    if str(server_args.speculative_draft_model_quantization).lower() == NAME:
        raise InputError(
            "SGLang's own kernels serve a draft model, not fp4_moe. Drop --speculative-draft-model-quantization."
        )
    if _has_flag(server_args):
        from fp4_moe_plugin.serving.sglang.options import read_overrides

        read_overrides(server_args.json_model_override_args)
        _refuse_conflicts(server_args, remedy="Drop that option")
        _declare_own_choices(server_args)
    step(server_args)


def _keep_the_experts(server_args: Any, step: Step) -> None:
    """For many families this step picks one of SGLang's own MoE runners, which would change the layers' shapes."""
    step(server_args)
    if _has_flag(server_args):
        _declare_own_choices(server_args)


def _check_what_was_chosen(server_args: Any, step: Step) -> None:
    """The last step. By now other flags, the environment or the model may have turned something on."""
    step(server_args)
    if _has_flag(server_args):
        _declare_own_choices(server_args)
        remedy = "SGLang chose that for this model and these flags: give another value"
        _refuse_conflicts(resolving_view(server_args), remedy)


def _declare_own_choices(server_args: Any) -> None:
    declare_resolution(server_args, NAME, moe_runner_backend="auto", disable_shared_experts_fusion=True)


def _refuse_conflicts(arguments: Any, remedy: str) -> None:
    for field, limit in LIMITS.items():
        value = getattr(arguments, field)
        if value not in limit.allowed:
            flag = "--" + field.replace("_", "-")
            given = flag if value is True else f"{flag} {value}"
            raise InputError(f"fp4_moe cannot start: {given} {limit.effect}. {remedy}, or drop --quantization fp4_moe.")
