"""The MoE layers of a checkpoint, as its tensors' names and shapes show them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from fp4_moe_plugin.checkpoint.collector import LayerLayout
from fp4_moe_plugin.checkpoint.config import SUFFIXES, is_gpt_oss, num_experts_of, text_config
from fp4_moe_plugin.checkpoint.dialect import Json, Meaning, Role, layer_key
from fp4_moe_plugin.checkpoint.files import Checkpoint, StoredTensor
from fp4_moe_plugin.checkpoint.names import ExpertName, Stacking, parse, split_projections
from fp4_moe_plugin.checkpoint.validate import is_packed
from fp4_moe_plugin.errors import CheckpointError

Entry = tuple[ExpertName, StoredTensor]


@dataclass(frozen=True)
class StoredLayer:
    layout: LayerLayout
    stacking: Stacking
    entries: list[Entry]
    is_draft: bool  # of a multi-token predictor, used only by speculative decoding

    @cached_property
    def is_packed(self) -> bool:
        """Whether it holds FP4 codes, and not weights of 8 bits or more."""
        return any(is_packed(tensor.dtype) for _, tensor in _matrices(self.entries))


def find_layers(checkpoint: Checkpoint) -> list[StoredLayer]:
    """In the model's order, with the layers of a draft model last."""
    grouped: dict[str, list[Entry]] = defaultdict(list)
    for tensor in checkpoint.tensors.values():
        if name := parse(tensor.name):
            grouped[name.layer].append((name, tensor))
    if not grouped:
        raise CheckpointError(
            f"{checkpoint.folder} has no routed experts: no tensor is named like `...experts.0.up_proj.weight` "
            "or `...experts.gate_up_proj`. Use a mixture-of-experts model."
        )
    names = sorted(grouped, key=lambda name: (layer_key(name) or (True, 0), name))
    return [_describe(name, grouped[name], checkpoint.config) for name in names]


def layers_without_experts(checkpoint: Checkpoint, layers: list[StoredLayer]) -> list[int]:
    """Those that have a router like the MoE layers' but no experts, or no tensors at all."""
    block = re.sub(r"\\\.\d+\\\.", r"\\.(\\d+)\\.", re.escape(layers[0].layout.name.removesuffix("experts")), count=1)
    routed = {
        int(m[1]) for name in checkpoint.tensors if (m := re.match(rf"{block}(?:gate|router)\.", name)) and m.groups()
    }
    present = {key[1] for name in checkpoint.tensors if (key := layer_key(name))}
    absent = set(range(text_config(checkpoint.config).get("num_hidden_layers") or 0)) - present
    return sorted((routed | absent) - {key[1] for layer in layers if (key := layer_key(layer.layout.name))})


def _matrices(entries: list[Entry]) -> Iterator[Entry]:
    return (entry for entry in entries if SUFFIXES.get(entry[0].suffix) == Meaning(Role.CODES))


def _describe(layer: str, entries: list[Entry], config: Json) -> StoredLayer:
    stacked = {n.projection: t for n, t in _matrices(entries) if n.expert is None and len(t.shape) == 3}
    stacking = Stacking(_is_transposed(stacked, config), interleaved=is_gpt_oss(config))
    # Sizes go by the majority, so that a misshapen tensor is the one that gets named.
    sizes: Counter[tuple[int, int]] = Counter()
    count = 0
    for (name, dtype, shape), votes in Counter(
        (ExpertName("", n.expert and 0, n.stored, n.suffix), t.dtype, t.shape) for n, t in _matrices(entries)
    ).items():
        outline = StoredTensor("", dtype, shape, entries[0][1].path, 0).outline()
        if name.expert is None and shape:
            outline, count = outline.new_empty(shape[1:]), max(count, shape[0])
        for projection, matrix in split_projections(name, outline, stacking) if outline.ndim > 1 else ():
            if matrix.ndim == 2:
                n, k = matrix.shape[0], matrix.shape[1] * (2 if is_packed(dtype) else 1)
                sizes[(n, k) if projection == "down" else (k, n)] += votes
    if not sizes:
        raise CheckpointError(f"{layer} has no weight matrix at all. Download or convert the model again.")
    (hidden, intermediate), _ = sizes.most_common(1)[0]
    count = num_experts_of(config) or max(count, *(1 + (name.expert or 0) for name, _ in entries))
    stored = {name.projection: name.stored for name, _ in entries}
    # A gate that is missing from every expert must not pass for a model that has none.
    text = text_config(config)
    may_lack_gate = "mlp_hidden_act" in text or "relu2" in str(text.get("hidden_act"))
    gated = "gate" in stored or "gate_up" in stored or not may_lack_gate
    spelling = ("w1", "w3", "w2") if re.fullmatch(r"w\d+", entries[0][0].stored) else LayerLayout.spelling
    is_draft, index = layer_key(layer) or (False, 0)
    is_draft |= index >= (text.get("num_hidden_layers") or index + 1)
    return StoredLayer(LayerLayout(layer, count, hidden, intermediate, gated, spelling), stacking, entries, is_draft)


def _is_transposed(stacked: dict[str, StoredTensor], config: Json) -> bool:
    """[E, 2I, H] with [E, H, I] cannot be taken for [E, H, 2I] with [E, I, H], even where one is square."""
    if "down" not in stacked:
        return False
    _, rows, columns = stacked["down"].shape
    per_byte = 2 if is_packed(stacked["down"].dtype) else 1
    if "gate_up" in stacked:
        return stacked["gate_up"].shape[1:] == (columns // per_byte, 2 * per_byte * rows)
    text = text_config(config)
    return rows != columns == (text.get("moe_latent_size") or text.get("hidden_size"))
