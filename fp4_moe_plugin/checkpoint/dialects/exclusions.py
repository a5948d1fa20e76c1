"""The lists of what a converted checkpoint leaves unquantized.

vLLM holds these lists against its own names for the modules, which need not be the checkpoint's. It fuses some
(`q_proj` into `qkv_proj`) and renames others (`mamba` to `mixer`). A family that it has no code for runs on
Transformers' model, whose names may differ again (`block_sparse_moe.gate` is `mlp.router` there).
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from fp4_moe_plugin.checkpoint.layout import LayerLayout
from fp4_moe_plugin.checkpoint.names import FUSED_LINEARS
from fp4_moe_plugin.checkpoint.patterns import matches

# An expert's name has `experts` in it or, where a model's code leaves that out, an expert's number.
_EXPERTS = r".*\.experts\b|.*\.\d+\.(gate|up|down)_proj$"

_TRANSFORMERS_SPELLING = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Modules:
    """A converted model's modules.

    kept: the names of those whose matrices stay unquantized.
    converted: the expert layers that are FP4. skipped: the expert layers that are not quantized.
    fp8_layers, fp8_linears: the expert layers, and the names of the other modules, that are FP8.
    """

    kept: list[str]
    converted: list[LayerLayout]
    skipped: list[LayerLayout]
    fp8_layers: list[LayerLayout] = field(default_factory=list)
    fp8_linears: list[str] = field(default_factory=list)


def all_but_the_targets(modules: Modules) -> str:
    """SGLang refuses a module that is neither a target nor ignored, and has names of its own for some."""
    last_names = {name.rpartition(".")[2] for name in modules.fp8_linears}
    last_names |= {FUSED_LINEARS[name] for name in last_names}
    linears = rf"|.*\.({'|'.join(sorted(last_names))})$" if last_names else ""
    return f"re:(?!{_EXPERTS}{linears})"


def names_to_ignore(modules: Modules, model_type: str) -> list[str]:
    """The list for a dialect that names what it quantizes. Only a skipped layer could be mistaken for quantized."""
    skipped = list(modules.skipped)
    if skipped:
        skipped += _in_transformers(modules, model_type).skipped
    # vLLM asks about a layer by its first expert, even if the experts are stacked. A tied head has no tensor.
    return sorted({*modules.kept, *_first_experts(skipped), "lm_head"})


def patterns_to_exclude(modules: Modules, model_type: str) -> list[str]:
    """The list for ModelOpt, which takes every module that is not listed for quantized."""
    renamed = _in_transformers(modules, model_type)
    quantized = _first_experts(modules.converted + renamed.converted)
    stored = _subtrees(modules)
    others = (_subtrees(renamed) | _under_any_parent(modules)) - stored
    return sorted(stored | {pattern for pattern in others if not any(matches(pattern, name) for name in quantized)})


def _first_experts(layouts: list[LayerLayout]) -> list[str]:
    return [layout.label(projection, 0, "").rstrip(".") for layout in layouts for projection in layout.projections]


def _subtrees(modules: Modules) -> set[str]:
    """Patterns for the largest modules without quantized experts. They match even if a module inside is renamed."""
    layers = [layout.name for layout in modules.converted]
    above_experts = {name for layer in layers for name in _path_to(layer)}
    patterns = {"lm_head", *(layout.name for layout in modules.skipped)}
    patterns |= {layer.removesuffix("experts") + "gate" for layer in layers}  # vLLM's name for any router
    for module in modules.kept:
        root = next((name for name in _path_to(module) if name not in above_experts), None)
        if root is not None:
            patterns.add(root if root == module else f"{root}.*")
    return patterns


def _path_to(module: str) -> list[str]:
    """`a.b.c` gives `a`, `a.b` and `a.b.c`."""
    parts = module.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def _under_any_parent(modules: Modules) -> set[str]:
    """Patterns such as `*.q_proj` for the kept modules. They match even if a module above is renamed."""
    names = {module.rpartition(".")[2] for module in modules.kept if "." in module}
    return {f"*.{name}" for name in names if not name.isdigit()}


def _in_transformers(modules: Modules, model_type: str) -> Modules:
    """The same modules, under the names that they have in Transformers' model."""
    rename = _renaming(model_type)

    def renamed(layout: LayerLayout) -> LayerLayout:
        name = rename(f"{layout.name}.0").removesuffix(".0")
        return layout if name == layout.name else replace(layout, name=name, spelling=_TRANSFORMERS_SPELLING)

    return Modules(
        kept=[rename(module) for module in modules.kept],
        converted=[renamed(layout) for layout in modules.converted],
        skipped=[renamed(layout) for layout in modules.skipped],
    )


def _renaming(model_type: str) -> Callable[[str], str]:
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    transforms = get_checkpoint_conversion_mapping(model_type) or ()
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    return lambda module: rename_source_key(f"{module}.weight", renamings, [])[0].removesuffix(".weight")
