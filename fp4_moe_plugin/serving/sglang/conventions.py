"""What SGLang's models expect a method to compute. `moe_config` is SGLang's `MoeRunnerConfig`."""

from typing import Any

from fp4_moe_kernels import Activation
from fp4_moe_kernels.activation import FUNCTIONS
from fp4_moe_plugin.errors import InputError

# Off CUDA, these modules multiply the routed experts' sum by `routed_scaling_factor` themselves. On CUDA they leave
# that to the method, as all others do everywhere. A test holds the list against SGLang's source.
BLOCKS_THAT_SCALE_OFF_CUDA = ("DeepseekV2MoE", "Glm4MoeSparseMoeBlock", "Glm4MoeLiteSparseMoeBlock", "MiniCPM5Moe")


def routing_factor(moe_config: Any, block: object, is_cuda: bool) -> float:
    """What the method must multiply the router's weights by. `block` is the module that calls the experts."""
    scales_itself = any(kind.__name__ in BLOCKS_THAT_SCALE_OFF_CUDA for kind in type(block).__mro__)
    if moe_config.routed_scaling_factor is None or (scales_itself and not is_cuda):
        return 1.0
    return moe_config.routed_scaling_factor


def activation_of(moe_config: Any) -> Activation:
    """The function between the GEMMs, as SGLang's Triton runner reads these settings."""
    name = "silu" if moe_config.activation == "silu_rounded" else moe_config.activation
    alpha = moe_config.gemm1_alpha
    limit = moe_config.gemm1_clamp_limit
    if name not in FUNCTIONS:
        raise InputError(f"This model's experts use {name!r}, an unknown activation. Serve it without fp4_moe.")
    if name == "situ":
        return Activation(name, gate_cap=4.0 if alpha is None else alpha, up_cap=limit)
    if name != "silu" or not moe_config.is_gated:
        return Activation(name, gated=moe_config.is_gated)
    if alpha is not None:
        beta = 1.0 if moe_config.gemm1_beta is None else moe_config.gemm1_beta
        return Activation(alpha=alpha, beta=beta, limit=limit)
    if limit is not None:
        return Activation("silu_step", limit=limit)
    return Activation(limit=moe_config.swiglu_limit or None)
