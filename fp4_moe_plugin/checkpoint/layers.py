"""The MoE layers of a checkpoint, as its tensors' names and shapes show them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from fp4_moe_kernels import Activation
from fp4_moe_plugin.checkpoint import encodings
from fp4_moe_plugin.checkpoint.config import SUFFIXES, has_experts, is_gpt_oss, num_experts_of, text_config
from fp4_moe_plugin.checkpoint.dialects.base import Json, layer_key
from fp4_moe_plugin.checkpoint.files import Checkpoint, StoredTensor
from fp4_moe_plugin.checkpoint.names import ExpertName, Stacking, parse
from fp4_moe_plugin.checkpoint.validate import WIDE_FLOATS, is_packed
from fp4_moe_plugin.errors import CheckpointError, LayoutError
from fp4_moe_plugin.loading.collector import LayerLayout

Entry = tuple[ExpertName, StoredTensor]
Parts = dict[str, StoredTensor]  # a matrix's tensors, by suffix
_MOST_EXPERTS = 2**16


@dataclass(frozen=True)
class StoredLayer:
    """Names and shapes do not show the order of fused rows or the activation: `conventions.py` settles those."""

    layout: LayerLayout
    stacking: Stacking
    entries: list[Entry]
    matrices: dict[ExpertName, Parts]  # the same tensors, under the name of each matrix or stack of matrices
    is_draft: bool  # of a multi-token predictor, used only by speculative decoding
    activation: Activation | None = None

    @property
    def index(self) -> int:
        key = layer_key(self.layout.name)
        return key[1] if key else 0

    @cached_property
    def is_packed(self) -> bool:
        """Whether it holds FP4 codes."""
        return any(encodings.holds_fp4(parts) for parts in self.matrices.values())

    @cached_property
    def is_quantized(self) -> bool:
        return any(name.suffix in encodings.CODES and tensor.dtype not in WIDE_FLOATS for name, tensor in self.entries)

    def shapes_of(self, name: ExpertName) -> Iterator[tuple[str, tuple[int, ...] | None]]:
        """Each projection that this entry of `matrices` holds, with the [outputs, inputs] of one expert's."""
        return _shapes_of(name, self.matrices[name], self.stacking)


def find_layers(checkpoint: Checkpoint) -> list[StoredLayer]:
    """In the model's order, with the layers of a draft model last."""
    grouped: dict[str, list[Entry]] = defaultdict(list)
    for tensor in checkpoint.tensors.values():
        if name := parse(tensor.name):
            grouped[name.layer].append((name, tensor))
    if not grouped:
        raise _no_layers(checkpoint)
    names = sorted(grouped, key=lambda name: (layer_key(name) or (True, 0), name))
    return [_describe(name, grouped[name], checkpoint.config) for name in names]


def _no_layers(checkpoint: Checkpoint) -> CheckpointError:
    candidates = [
        tensor
        for name, tensor in checkpoint.tensors.items()
        if len(tensor.shape) > 1 and re.search(r"(?<!shared_)experts?[._]|put_linear", name)
    ]
    candidates += [t for t in checkpoint.tensors.values() if len(t.shape) == 3 and "conv" not in t.name]
    if candidates and has_experts(checkpoint.config):
        return _unsupported(max(candidates, key=lambda tensor: tensor.nbytes))
    return LayoutError(
        f"{checkpoint.folder} has no routed experts: no tensor is named like `...experts.0.up_proj.weight` "
        "or `...experts.gate_up_proj`. Use a mixture-of-experts model."
    )


def _unsupported(tensor: StoredTensor) -> LayoutError:
    return LayoutError(
        f"This model stores its experts as {tensor.name} {list(tensor.shape)}, a layout that fp4_moe does not "
        "support. The files may well be sound: use the model without fp4_moe."
    )


def _describe(layer: str, entries: list[Entry], config: Json) -> StoredLayer:
    matrices: dict[ExpertName, Parts] = defaultdict(dict)
    for name, tensor in entries:
        matrices[ExpertName(layer, name.expert, name.stored, "weight")][name.suffix] = tensor
    _refuse_duplicates(entries)
    codes = [(name, tensor) for name, tensor in entries if name.suffix in encodings.CODES]
    stacked = {name.projection: t for name, t in codes if name.expert is None and len(t.shape) == 3}
    stacking = Stacking(_is_transposed(stacked, config), interleaved=is_gpt_oss(config))
    # Sizes go by the majority, so that a misshapen tensor is the one that gets named.
    sizes: Counter[tuple[int, int]] = Counter()
    for name, parts in matrices.items():
        for projection, shape in _shapes_of(name, parts, stacking):
            if shape and len(shape) == 2 and all(shape):
                sizes[(shape[0], shape[1]) if projection == "down" else (shape[1], shape[0])] += 1
    if not sizes and all(name.suffix in SUFFIXES for name, _ in entries) and not codes:
        raise CheckpointError(f"{layer} has no weight matrix at all. Download or convert the model again.")
    if not sizes:
        raise _unsupported((codes or entries)[0][1])
    (hidden, intermediate), _ = sizes.most_common(1)[0]
    count = num_experts_of(config) or max(
        tensor.shape[0] if name.expert is None and tensor.shape else 1 + (name.expert or 0) for name, tensor in codes
    )
    if count > _MOST_EXPERTS:
        raise CheckpointError(f"{layer} would have {count} experts. Check that config.json belongs to these weights.")
    projections = {name.projection for name in matrices}
    # A gate that is missing from every expert must not pass for a model that has none.
    text = text_config(config)
    may_lack_gate = "mlp_hidden_act" in text or "relu2" in str(text.get("hidden_act"))
    gated = bool(projections & {"gate", "gate_up"}) or not may_lack_gate
    layout = LayerLayout(layer, count, hidden, intermediate, gated)
    if re.fullmatch(r"w\d+", entries[0][0].stored):
        layout = replace(layout, spelling=("w1", "w3", "w2"))
    _, index = layer_key(layer) or (False, 0)
    is_draft = "mtp" in layer or index >= (text.get("num_hidden_layers") or index + 1)
    return StoredLayer(layout, stacking, entries, dict(matrices), is_draft)


def _refuse_duplicates(entries: list[Entry]) -> None:
    """Under two spellings, or once alone and once in a stack. Loaders differ in which of the two they use."""
    seen: dict[tuple[str, object], dict[int | None, str]] = defaultdict(dict)
    for name, tensor in entries:
        role = SUFFIXES[name.suffix].role if name.suffix in SUFFIXES else name.suffix
        for projection in name.projection.split("_"):
            holders = seen[projection, role]
            other = holders.get(name.expert) or holders.get(None)
            if name.expert is None:
                other = next(iter(holders.values()), None)
            if other:
                raise CheckpointError(
                    f"{other} and {tensor.name} are the same tensor of one expert under two names. "
                    "Remove the one that does not belong, or export the model again."
                )
            holders[name.expert] = tensor.name


def _shapes_of(name: ExpertName, parts: Parts, stacking: Stacking) -> Iterator[tuple[str, tuple[int, ...] | None]]:
    suffix = encodings.first_present(encodings.CODES, parts)
    if suffix is None:
        return
    if name.expert is None:
        parts = {key: tensor.of_expert(0) for key, tensor in parts.items()}
        one = parts[suffix].shape
        if suffix == "blocks" and len(one) == 3:
            one = (one[0], one[1] * one[2])
        parts[suffix] = replace(parts[suffix], shape=one[::-1] if stacking.transposed else one)
    shape = encodings.matrix_shape(parts)
    if name.projection != "gate_up":
        yield name.projection, shape
    else:
        yield "gate", shape and (shape[0] // 2, *shape[1:])
        yield "up", shape and (shape[0] - shape[0] // 2, *shape[1:])


def _is_transposed(stacked: dict[str, StoredTensor], config: Json) -> bool:
    """[E, 2I, H] with [E, H, I] cannot be taken for [E, H, 2I] with [E, I, H], even where one is square."""
    if "down" not in stacked:
        return False
    _, rows, columns = stacked["down"].shape
    per_byte = 2 if is_packed(stacked["down"].dtype) else 1
    if "gate_up" in stacked:
        return stacked["gate_up"].shape[1:] == (columns // per_byte, 2 * per_byte * rows)
    text = text_config(config)
    hidden = text.get("moe_latent_size") or text.get("hidden_size")
    return rows != columns == hidden
