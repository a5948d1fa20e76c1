"""Replacing SGLang's functions through its own registry of hooks."""

from collections.abc import Callable, Mapping
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

Original = Callable[..., Any]


def wrap(hooks: Mapping[str, Callable[..., Any]]) -> None:
    """By its name under `sglang.srt`, each function's replacement, which gets the original as its first argument."""
    for name, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{name}", hook, HookType.AROUND)
    HookRegistry.apply_hooks()
    for name in hooks:
        if f"sglang.srt.{name}" not in HookRegistry._patched:  # SGLang only logs that
            raise RuntimeError(f"fp4_moe needs {name}, which this SGLang lacks. Install SGLang 1.0.1.")
