"""What a checkpoint's names and shapes must satisfy, whatever its architecture. No weights are read."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fp4_moe_plugin.checkpoint import encodings, validate
from fp4_moe_plugin.checkpoint.config import text_config
from fp4_moe_plugin.checkpoint.dense import PLAIN, is_plain
from fp4_moe_plugin.checkpoint.dialects.base import Json
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.checkpoint.findings import Findings, first_of
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.checkpoint.names import FUSED_LINEARS
from fp4_moe_plugin.checkpoint.patterns import Coverage

Others = Mapping[str, encodings.Parts]  # as `other_tensors` gives them


class Place(NamedTuple):
    """Where a tensor lies in the decoder: the number of its layer, and the rest of its name."""

    layer: int
    rest: str


class Decoder:
    """The numbered layers among which the MoE layers lie.

    prefix: what comes before a layer's number in a name. count: how many layers the config says, if it does.
    layers: by layer number, the rest of the name of each tensor that is not an expert's.
    with_experts: the numbers of the layers that have experts.
    """

    def __init__(self, checkpoint: Checkpoint, layers: list[StoredLayer], others: Others) -> None:
        prefixes = Counter(re.split(r"(?<=\.)\d+\.", layer.layout.name)[0] for layer in layers if not layer.is_draft)
        self.prefix = prefixes.most_common(1)[0][0] if prefixes else "model.layers."
        self.count = text_config(checkpoint.config).get("num_hidden_layers")
        self.layers: dict[int, set[str]] = defaultdict(set)
        for name in others:
            if place := self.place_of(name):
                self.layers[place.layer].add(place.rest)
        self.with_experts = {place.layer for layer in layers if (place := self.place_of(layer.layout.name))}

    def place_of(self, name: str) -> Place | None:
        number, _, rest = name.removeprefix(self.prefix).partition(".")
        return Place(int(number), rest) if name.startswith(self.prefix) and number.isdecimal() else None

    def is_beyond(self, name: str) -> bool:
        """Whether the tensor belongs to a layer after the model's last."""
        place = self.place_of(name)
        return place is not None and self.count is not None and place.layer >= self.count


def lost_layers(decoder: Decoder) -> Iterator[str]:
    """A line for each layer that has no tensors at all, or has a router like the MoE layers' but no experts."""
    routers = {rest for index in decoder.with_experts for rest in decoder.layers[index] if _is_router(rest)}
    present = {index for index, names in decoder.layers.items() if names} | decoder.with_experts
    if not present:
        return
    for index in range(decoder.count or 0):
        if index not in present or (index not in decoder.with_experts and routers & decoder.layers[index]):
            yield f"layer {index} has no expert tensors"


def _is_router(name: str) -> bool:
    return re.search(r"\.(gate|router)\.", name) is not None


def surplus_layers(decoder: Decoder, config: Json) -> Iterator[str]:
    """A line for each layer past the config's last that is not a draft model's. vLLM would skip it in silence."""
    if decoder.count is None:
        return
    counts = [value for key, value in text_config(config).items() if re.search("nextn|mtp", key)]
    drafts = max((count for count in counts if isinstance(count, int)), default=0)
    beyond = sorted(index for index in {*decoder.layers, *decoder.with_experts} if index >= decoder.count)
    usual = {name for index, names in decoder.layers.items() if index < decoder.count for name in names}
    if len(beyond) <= drafts:
        return
    for index in beyond:
        if not any(re.search("eh_proj|[eh]norm|shared_head|mtp", name) for name in decoder.layers[index] - usual):
            yield f"{decoder.prefix}{index} is in the files, but config.json says num_hidden_layers is {decoder.count}"


def against_neighbours(decoder: Decoder, config: Json, others: Others) -> Findings:
    """For a model that cannot be held against its architecture: a layer should be like the others of its kind."""
    findings = Findings()
    width = text_config(config).get("hidden_size")
    table = decoder.prefix.removesuffix("layers.") + "embed_tokens.weight"
    embedding = others.get(table, {}).get(PLAIN)
    if width and embedding and embedding.shape[1:] != (width,):
        findings.problems.append(f"{table} is {list(embedding.shape)}, but config.json says hidden_size is {width}")
    indices = [index for index in sorted(decoder.with_experts) if decoder.count is None or index < decoder.count]
    kinds = Counter(frozenset(decoder.layers[index]) for index in indices)
    for index in indices:
        own = frozenset(decoder.layers[index])
        fuller = [kind for kind in kinds if own < kind]
        if kinds[own] > 1 or not fuller:
            continue
        for name in sorted(min(fuller, key=len) - own):
            module = name.split(".")[-2] if "." in name else ""
            is_essential = name.endswith(".weight") and (module in FUSED_LINEARS or _is_router(name))
            line = f"{decoder.prefix}{index}.{name} is missing, though other layers have it"
            if is_essential:
                findings.problems.append(line)
            else:
                findings.doubts.append(line)
    return findings


def against_declaration(quantization: Json, decoder: Decoder, layers: list[StoredLayer], others: Others) -> Findings:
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
        if last not in FUSED_LINEARS or not decoder.place_of(name) or decoder.is_beyond(name):
            continue
        if not is_plain(parts) and coverage.says_unquantized(module):
            wrong[ignored].append(module)
        fused = f"{parent}.{FUSED_LINEARS[last]}"
        if is_plain(parts) and is_attention_or_mlp(parent) and coverage.says_quantized(module, [fused]):
            wrong[undeclared.format("")].append(module)
    findings.problems += [f"{first_of(modules)} {fault}" for fault, modules in wrong.items()]
    return findings


def is_attention_or_mlp(module: str) -> bool:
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
        if name.expert is None:
            experts = range(layout.num_experts)
            fits = tensor.shape[:1] == (layout.num_experts,)
        else:
            experts = range(name.expert, name.expert + 1)
            fits = name.expert < layout.num_experts
        if not fits:
            yield f"{tensor.name} {list(tensor.shape)} has no place in a layer of {layout.num_experts} experts"
        if tensor.dtype not in validate.WIDE_FLOATS and not encodings.first_present(encodings.SCALES, parts):
            yield f"{tensor.name} is quantized, and its scales are missing"
        for projection, shape in layer.shapes_of(name):
            for expert in experts:
                shapes[expert, projection] = (tensor.name, shape)
    for expert in range(layout.num_experts):
        for projection in layout.projections:
            if (expert, projection) not in shapes:
                yield f"{layout.label(projection, expert, 'weight')} is missing"
                continue
            label, shape = shapes[expert, projection]
            if shape != layout.sizes(projection):
                yield f"{label} holds a matrix of {list(shape or ())}, not of {list(layout.sizes(projection))}"
