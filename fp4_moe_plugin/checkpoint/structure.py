"""What a checkpoint's names and shapes must satisfy, whatever its architecture. No weights are read."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from fp4_moe_plugin.checkpoint import encodings, validate
from fp4_moe_plugin.checkpoint.config import text_config
from fp4_moe_plugin.checkpoint.dialects.base import Json
from fp4_moe_plugin.checkpoint.files import Checkpoint, StoredTensor
from fp4_moe_plugin.checkpoint.findings import Findings, first_of
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.checkpoint.patterns import Coverage

Others = Mapping[str, Mapping[str, StoredTensor]]  # as `other_tensors` gives them

# The matrices that vLLM quantizes as the config says in every family, each with the module that it fuses them into.
_LINEAR = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    "o_proj": "o_proj",
    "down_proj": "down_proj",
}


class Stack:
    """The tensors of the numbered layers among which the MoE layers lie, by index and then by the rest of the name."""

    def __init__(self, checkpoint: Checkpoint, layers: list[StoredLayer], others: Others) -> None:
        prefixes = Counter(re.split(r"(?<=\.)\d+\.", layer.layout.name)[0] for layer in layers if not layer.is_draft)
        self.prefix = prefixes.most_common(1)[0][0] if prefixes else "model.layers."
        self.count = text_config(checkpoint.config).get("num_hidden_layers")
        self.layers: dict[int, set[str]] = defaultdict(set)
        for name in others:
            if place := self.place_of(name):
                self.layers[place[0]].add(place[1])
        self.with_experts = {place[0] for layer in layers if (place := self.place_of(layer.layout.name))}

    def place_of(self, name: str) -> tuple[int, str] | None:
        index, _, rest = name.removeprefix(self.prefix).partition(".")
        return (int(index), rest) if name.startswith(self.prefix) and index.isdecimal() else None

    def is_beyond(self, name: str) -> bool:
        """Whether it belongs to a layer after the model's last."""
        place = self.place_of(name)
        return place is not None and self.count is not None and place[0] >= self.count


def lost_layers(stack: Stack) -> Iterator[str]:
    """Those that have a router like the MoE layers' but no experts, or no tensors at all."""
    routers = {rest for index in stack.with_experts for rest in stack.layers[index] if _is_router(rest)}
    present = {index for index, names in stack.layers.items() if names} | stack.with_experts
    for index in range(stack.count or 0) if present else ():
        if index not in present or (index not in stack.with_experts and routers & stack.layers[index]):
            yield f"layer {index} has no expert tensors"


def _is_router(name: str) -> bool:
    return re.search(r"\.(gate|router)\.", name) is not None


def surplus_layers(stack: Stack, config: Json) -> Iterator[str]:
    """vLLM skips layers past the last in silence, since a draft model's are stored there."""
    if stack.count is None:
        return
    counts = [value for key, value in text_config(config).items() if re.search("nextn|mtp", key)]
    drafts = max((count for count in counts if isinstance(count, int)), default=0)
    beyond = sorted(index for index in {*stack.layers, *stack.with_experts} if index >= stack.count)
    usual = {name for index, names in stack.layers.items() if index < stack.count for name in names}
    for index in beyond if len(beyond) > drafts or drafts == 0 else ():
        if not any(re.search("eh_proj|[eh]norm|shared_head|mtp", name) for name in stack.layers[index] - usual):
            yield f"{stack.prefix}{index} is in the files, but config.json says num_hidden_layers is {stack.count}"


def against_neighbours(stack: Stack, config: Json, others: Others) -> Findings:
    """For a model that cannot be held against its architecture: a layer should be like the others of its kind."""
    findings = Findings()
    width = text_config(config).get("hidden_size")
    table = stack.prefix.removesuffix("layers.") + "embed_tokens.weight"
    if width and (embedding := others.get(table, {}).get("")) and embedding.shape[1:] != (width,):
        findings.problems.append(f"{table} is {list(embedding.shape)}, but config.json says hidden_size is {width}")
    indices = [index for index in sorted(stack.with_experts) if stack.count is None or index < stack.count]
    kinds = Counter(frozenset(stack.layers[index]) for index in indices)
    for index in indices:
        own = frozenset(stack.layers[index])
        fuller = [kind for kind in kinds if own < kind]
        if kinds[own] > 1 or not fuller:
            continue
        for name in sorted(min(fuller, key=len) - own):
            module = name.split(".")[-2] if "." in name else ""
            is_essential = name.endswith(".weight") and (module in _LINEAR or _is_router(name))
            line = f"{stack.prefix}{index}.{name} is missing, though other layers have it"
            (findings.problems if is_essential else findings.doubts).append(line)
    return findings


def against_declaration(quantization: Json, stack: Stack, layers: list[StoredLayer], others: Others) -> Findings:
    """Each layer that the config calls quantized and is not, or the reverse."""
    coverage = Coverage(quantization)
    findings = Findings()
    undeclared = "is unquantized, but the config does not say so{}. Add it to `ignore` or `exclude_modules`"
    ignored = "is quantized, but the config lists it as unquantized. Take it out of `ignore` or `exclude_modules`"
    for layer in layers:
        name = layer.layout.name
        module = layer.layout.label("down", 0, "").rstrip(".")
        aliases = [name, name.removesuffix(".experts")] + [tensor.name for _, tensor in layer.entries[:1]]
        lines = findings.doubts if layer.is_draft else findings.problems
        if layer.is_quantized and (coverage.says_unquantized(name) or coverage.says_unquantized(module)):
            lines.append(f"{name} {ignored}")
        elif not layer.is_quantized and coverage.says_quantized(module, aliases, is_expert=True):
            consequence = ", and speculative decoding would stop on it" if layer.is_draft else ""
            lines.append(f"{name} {undeclared.format(consequence)}")
    wrong: dict[str, list[str]] = defaultdict(list)
    for name, parts in others.items():
        module = name.removesuffix(".weight")
        parent, _, last = module.rpartition(".")
        if last not in _LINEAR or not stack.place_of(name) or stack.is_beyond(name):
            continue
        if "" not in parts and coverage.says_unquantized(module):
            wrong[ignored].append(module)
        fused = f"{parent}.{_LINEAR[last]}"
        if "" in parts and _is_attention_or_mlp(parent) and coverage.says_quantized(module, [fused]):
            wrong[undeclared.format("")].append(module)
    findings.problems += [f"{first_of(modules)} {fault}" for fault, modules in wrong.items()]
    return findings


def _is_attention_or_mlp(module: str) -> bool:
    """vLLM leaves the projections of some other mixers unquantized, whatever the config says."""
    return re.search(r"\.\d+\.(self_attn|mlp|mlp\.shared_experts?)$", module) is not None


def faults_of_experts(layer: StoredLayer) -> Iterator[str]:
    """Each matrix that is missing or misshapen, in a layer of any encoding."""
    layout = layer.layout
    shapes: dict[tuple[int, str], tuple[str, tuple[int, ...] | None]] = {}
    for name, parts in layer.matrices.items():
        codes = encodings.first_present(encodings.CODES, parts)
        if codes is None:
            continue
        tensor = parts[codes]
        is_stack = name.expert is None
        if (name.expert or 0) >= layout.num_experts or (is_stack and tensor.shape[:1] != (layout.num_experts,)):
            yield f"{tensor.name} {list(tensor.shape)} has no place in a layer of {layout.num_experts} experts"
        if tensor.dtype not in validate.WIDE_FLOATS and not encodings.first_present(encodings.SCALES, parts):
            yield f"{tensor.name} is quantized, and its scales are missing"
        for projection, shape in layer.shapes_of(name):
            for expert in range(layout.num_experts) if name.expert is None else [name.expert]:
                shapes[expert, projection] = (tensor.name, shape)
    for expert in range(layout.num_experts):
        for projection in layout.projections:
            label, shape = shapes.get((expert, projection), (None, None))
            if label is None:
                yield f"{layout.label(projection, expert, 'weight')} is missing"
            elif shape != layout.sizes(projection):
                yield f"{label} holds a matrix of {list(shape or ())}, not of {list(layout.sizes(projection))}"
