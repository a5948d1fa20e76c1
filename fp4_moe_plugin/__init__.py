"""Serving, converting and evaluating FP4 mixture-of-experts models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp4_moe_plugin.loading.load import load_experts
    from fp4_moe_plugin.loading.model import load_model

__all__ = ["load_experts", "load_model"]
_MODULES = {"load_experts": "fp4_moe_plugin.loading.load", "load_model": "fp4_moe_plugin.loading.model"}


def __getattr__(name: str) -> Any:
    # Every vLLM process imports this package, and so does `fp4-moe --help`: PyTorch and Triton can wait.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
