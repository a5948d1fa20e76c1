"""Serving, converting and evaluating FP4 mixture-of-experts models."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp4_moe_plugin.loading.load import load_experts

__all__ = ["load_experts"]


def __getattr__(name: str) -> Any:
    # Every vLLM process imports this package, and so does `fp4-moe --help`: PyTorch and Triton can wait.
    if name != "load_experts":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fp4_moe_plugin.loading.load import load_experts

    return load_experts
