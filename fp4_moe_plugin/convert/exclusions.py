"""The lists of what a converted checkpoint leaves unquantized.

vLLM holds these lists against its own names for the modules, which need not be the checkpoint's. It fuses some
(`q_proj` into `qkv_proj`) and renames others (`mamba` to `mixer`). A family that it has no code for runs on
Transformers' model, whose names may differ again (`block_sparse_moe.gate` is `mlp.router` there).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from fp4_moe_plugin.checkpoint.patterns import matches
from fp4_moe_plugin.loading.collector import LayerLayout


@dataclass(frozen=True)
class Modules:
    """kept: those whose matrices stay unquantized. converted, skipped: the quantized expert layers, and the others."""

    kept: list[str]
    converted: list[LayerLayout]
    skipped: list[LayerLayout]


def names_to_ignore(modules: Modules, model_type: str) -> list[str]:
    """For a dialect that says what it quantizes, so that only a skipped layer could be mistaken for quantized."""
    skipped = modules.skipped + _in_transformers(modules, model_type).skipped if modules.skipped else []
    # vLLM asks about a layer by its first expert, even if the experts are stacked. A tied head has no tensor.
    return sorted({*modules.kept, *_first_experts(skipped), "lm_head"})


def patterns_to_exclude(modules: Modules, model_type: str) -> list[str]:
    """For ModelOpt, which takes every module that is not listed for quantized."""
    renamed = _in_transformers(modules, model_type)
    quantized = _first_experts(modules.converted + renamed.converted)
    stored = _subtrees(modules)
    others = (_subtrees(renamed) | _under_any_parent(modules)) - stored
    return sorted(stored | {pattern for pattern in others if not any(matches(pattern, name) for name in quantized)})


def _first_experts(layouts: list[LayerLayout]) -> list[str]:
    return [layout.label(projection, 0, "").rstrip(".") for layout in layouts for projection in layout.projections]


def _subtrees(modules: Modules) -> set[str]:
    """The largest that hold no quantized experts. They still match when a module inside them is renamed."""
    layers = [layout.name for layout in modules.converted]
    above_experts = {layer.rsplit(".", up)[0] for layer in layers for up in range(layer.count(".") + 1)}
    patterns = {"lm_head", *(layout.name for layout in modules.skipped)}
    patterns |= {layer.removesuffix("experts") + "gate" for layer in layers}  # vLLM's name for any router
    for module in modules.kept:
        ancestors = (module.rsplit(".", up)[0] for up in range(module.count("."), -1, -1))
        root = next((name for name in ancestors if name not in above_experts), None)
        if root is not None:
            patterns.add(root if root == module else f"{root}.*")
    return patterns


def _under_any_parent(modules: Modules) -> set[str]:
    """These still match when a module above them is renamed."""
    names = {module.rpartition(".")[2] for module in modules.kept if "." in module}
    return {f"*.{name}" for name in names if not name.isdigit()}


def _in_transformers(modules: Modules, model_type: str) -> Modules:
    rename = _renaming(model_type)

    def renamed(layout: LayerLayout) -> LayerLayout:
        name = rename(f"{layout.name}.0").removesuffix(".0")
        return layout if name == layout.name else replace(layout, name=name, spelling=LayerLayout.spelling)

    return Modules(
        kept=[rename(module) for module in modules.kept],
        converted=[renamed(layout) for layout in modules.converted],
        skipped=[renamed(layout) for layout in modules.skipped],
    )


def _renaming(model_type: str) -> Callable[[str], str]:
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [
        each for each in get_checkpoint_conversion_mapping(model_type) or () if isinstance(each, WeightRenaming)
    ]
    return lambda module: rename_source_key(f"{module}.weight", renamings, [])[0].removesuffix(".weight")
