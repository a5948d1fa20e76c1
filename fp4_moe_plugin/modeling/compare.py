"""Holding a checkpoint's tensors against those that its architecture has in Transformers.

Published checkpoints also hold what Transformers leaves out, such as draft layers and KV-cache scales, and some name
a module otherwise than it does. Those are sound, so they are at most doubts, or reported as unchecked.
"""

import re
from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace

import torch
from torch import Tensor

from fp4_moe_plugin.checkpoint import encodings
from fp4_moe_plugin.checkpoint.dense import PLAIN, is_plain
from fp4_moe_plugin.checkpoint.dialects.base import layer_key
from fp4_moe_plugin.checkpoint.findings import Findings, first_of
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.checkpoint.structure import Decoder, Others
from fp4_moe_plugin.modeling.skeleton import Placement, Sizes, Skeleton, sizes_of

_HARMLESS = re.compile(
    r"(^|[._])mtp|inv_freq$|[._]([kvq]|kv|prob|input|output)_(scale|zero_point)$|_quantizer\.|_cached$|\.weight_shape$"
)
_OTHER_MODALITY = re.compile("vis|audio|image|video|talker|code2wav|projector")
_EXPERT_MATRICES = re.compile(r"(gate_up|gate|up|down)_proj(_bias)?")


def compare(
    skeleton: Skeleton, layers: list[StoredLayer], modules: dict[str, str], others: Others, decoder: Decoder
) -> Findings:
    """Each tensor that is missing, extra or misshapen. `modules` is what `Skeleton.experts_of` gives."""
    findings = Findings()
    shapes = {
        name: parts[PLAIN].shape if is_plain(parts) else encodings.matrix_shape(parts)
        for name, parts in others.items()
        if not _HARMLESS.search(name) or name in skeleton.state
    }
    placement = skeleton.place({name: torch.empty(shape or (), device="meta") for name, shape in shapes.items()})
    for layer in layers:
        if layer.layout.name in modules:
            findings.problems += _faults_of_layer(layer, skeleton.model.get_submodule(modules[layer.layout.name]))

    unknown_shapes = {name for name, shape in shapes.items() if shape is None}
    findings.problems += [
        f"{first_of(names)} does not have the shape that the model needs" for names in placement.unfit
    ]
    for target, value in placement.values.items():
        expected = skeleton.state.get(target)
        sources = placement.sources[target]
        if expected is not None and not _same_shape(value, expected) and not unknown_shapes.intersection(sources):
            findings.problems.append(
                f"{first_of(sources)} is {list(value.shape)}, but config.json makes it {list(expected.shape)}"
            )

    missing, extra = _missing_and_extra(skeleton, placement, set(modules.values()))
    extra = {name: target for name, target in extra.items() if not decoder.is_beyond(name)}
    findings.extend(_judge(skeleton, placement, missing, extra))
    return findings


def _same_shape(value: Tensor, expected: Tensor) -> bool:
    return [size for size in value.shape if size != 1] == [size for size in expected.shape if size != 1]


def _faults_of_layer(layer: StoredLayer, module: torch.nn.Module) -> Iterator[str]:
    layout = layer.layout
    found = Sizes(num_experts=layout.num_experts, hidden=layout.hidden, intermediate=layout.intermediate)
    expected = sizes_of(module)
    if found != expected:
        yield f"{layout.name} has {found}, but config.json makes it {expected}"


def _missing_and_extra(skeleton: Skeleton, placement: Placement, experts: set[str]) -> tuple[list[str], dict[str, str]]:
    """The model's names for the missing tensors, and its would-be names for the extra ones, by stored name."""
    missing = set()
    for name in skeleton.state.keys() - placement.sources.keys():
        module, _, last = name.rpartition(".")
        if not (module in experts and _EXPERT_MATRICES.fullmatch(last)):  # the collector sees to those
            missing.add(name)
    for target, source in skeleton.model.all_tied_weights_keys.items():
        if target in placement.sources or source in placement.sources:
            missing -= {target, source}
        else:
            missing.discard(target)
    keys = SimpleNamespace(missing_keys=missing, unexpected_keys=set(placement.unplaced.values()))
    skeleton.model._adjust_missing_and_unexpected_keys(keys)  # drops those that the family calls optional
    extra = {name: target for name, target in placement.unplaced.items() if target in keys.unexpected_keys}
    return [name for name in skeleton.state if name in keys.missing_keys], extra


def _kind(name: str) -> str:
    """The name with `*` for each number, so that the same tensor has the same name in every layer."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def _part(name: str) -> str:
    """The part of a model that a tensor is in, such as its vision tower."""
    return name.removeprefix("model.").partition(".")[0]


def _judge(skeleton: Skeleton, placement: Placement, missing: list[str], extra: dict[str, str]) -> Findings:
    """Sorts the missing and extra tensors into problems, doubts and what cannot be checked."""
    findings = Findings()
    placed_kinds = {_kind(name) for name in placement.sources}
    placed_parts = {_part(name) for name in placement.sources}
    buffers = {name for name, _ in skeleton.model.named_buffers()}
    # A tensor that no layer has, where the checkpoint has a stranger that could be it, may only be named otherwise.
    places_of_extra = {layer_key(target) for target in extra.values()}
    renamed = [name for name in missing if _kind(name) not in placed_kinds and layer_key(name) in places_of_extra]
    if renamed:
        findings.unchecked.append(
            f"{first_of(list(extra))}: Transformers expects {first_of(renamed)}, and knows no such name"
        )
    absent_parts: dict[str, list[str]] = {}
    for name in sorted(set(missing) - set(renamed)):
        if _part(name) not in placed_parts and _OTHER_MODALITY.search(_part(name)):
            absent_parts.setdefault(_part(name), []).append(name)
        elif name in buffers and _kind(name) not in placed_kinds and "bias" not in name:
            findings.doubts.append(f"{skeleton.stored_name(name)} is missing, so it keeps its default")
        else:
            findings.problems.append(f"{skeleton.stored_name(name)} is missing")
    for names in absent_parts.values():
        findings.doubts.append(f"{first_of(names)} is missing, so the model can be served for text only")

    if renamed:  # then the extra tensors are reported above
        return findings
    kinds = Counter(_kind(target) for target in extra.values())
    strangers = []
    for name, target in extra.items():
        # vLLM drops a bias that the config does not ask for in silence. What many layers have, it may well know.
        is_dropped_bias = target.endswith(".bias") and target.removesuffix("bias") + "weight" in skeleton.state
        is_stray = kinds[_kind(target)] == 1 and _part(target) in placed_parts
        if is_stray or (is_dropped_bias and ".gate." not in target):
            findings.problems.append(f"{name} is not part of the model that config.json describes")
        else:
            strangers.append(name)
    if strangers:
        findings.doubts.append(f"{first_of(strangers)} is not part of this model in Transformers")
    return findings
