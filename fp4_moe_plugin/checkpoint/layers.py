"""The MoE layers of a checkpoint, as its tensors' names and shapes show them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from fp4_moe_kernels import Activation
from fp4_moe_plugin.checkpoint import encodings
from fp4_moe_plugin.checkpoint.config import SUFFIXES, has_experts, is_gpt_oss, num_experts_of, text_config
from fp4_moe_plugin.checkpoint.dialects.base import Json, LayerKey, layer_key
from fp4_moe_plugin.checkpoint.encodings import Parts
from fp4_moe_plugin.checkpoint.files import Checkpoint, StoredTensor
from fp4_moe_plugin.checkpoint.layout import LayerLayout
from fp4_moe_plugin.checkpoint.names import ExpertName, Stacking, parse
from fp4_moe_plugin.checkpoint.validate import FP8, WIDE_FLOATS, is_packed
from fp4_moe_plugin.errors import CheckpointError, LayoutError

Entry = tuple[ExpertName, StoredTensor]
_MOST_EXPERTS = 2**16


@dataclass(frozen=True)
class StoredLayer:
    """One MoE layer's routed experts in a checkpoint. `entries` are its tensors, each with its parsed name.

    Names and shapes do not show the order of fused rows or the activation: `conventions.py` settles those.
    """

    layout: LayerLayout
    stacking: Stacking
    entries: list[Entry]
    matrices: dict[ExpertName, Parts]  # the same tensors, under the name of each matrix or stack of matrices
    is_draft: bool  # of a multi-token predictor, used only by speculative decoding
    activation: Activation | None = None

    @property
    def index(self) -> int:
        key = layer_key(self.layout.name)
        return key.number if key else 0

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for _, tensor in self.entries)

    @cached_property
    def is_packed(self) -> bool:
        """Whether it holds FP4 codes."""
        return any(encodings.holds_fp4(parts) for parts in self.matrices.values())

    @cached_property
    def is_quantized(self) -> bool:
        return any(name.suffix in encodings.CODES and tensor.dtype not in WIDE_FLOATS for name, tensor in self.entries)

    @property
    def is_fp8(self) -> bool:
        return any(name.suffix in encodings.CODES and tensor.dtype in FP8 for name, tensor in self.entries)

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
    unnumbered = LayerKey(is_draft=True, number=0)
    names = sorted(grouped, key=lambda name: (layer_key(name) or unnumbered, name))
    return [_describe(name, grouped[name], checkpoint.config) for name in names]


def _no_layers(checkpoint: Checkpoint) -> CheckpointError:
    candidates = [
        tensor
        for name, tensor in checkpoint.tensors.items()
        if len(tensor.shape) > 1 and re.search(r"(?<!shared_)experts?[._]|put_linear", name)
    ]
    candidates += [
        tensor for tensor in checkpoint.tensors.values() if len(tensor.shape) == 3 and "conv" not in tensor.name
    ]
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
    _refuse_duplicates(entries)
    matrices: dict[ExpertName, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in entries:
        matrices[name.matrix][name.suffix] = tensor
    codes = [(name, tensor) for name, tensor in entries if name.suffix in encodings.CODES]
    if not codes and all(name.suffix in SUFFIXES for name, _ in entries):
        raise CheckpointError(f"{layer} has no weight matrix at all. Download or convert the model again.")
    stacks = {name.projection: tensor for name, tensor in codes if name.expert is None and len(tensor.shape) == 3}
    stacking = Stacking(transposed=_is_transposed(stacks, config), interleaved=is_gpt_oss(config))
    sizes = _usual_sizes(matrices, stacking)
    if sizes is None:
        _, example = (codes or entries)[0]
        raise _unsupported(example)
    hidden, intermediate = sizes
    count = num_experts_of(config) or max(_experts_implied_by(name, tensor) for name, tensor in codes)
    if count > _MOST_EXPERTS:
        raise CheckpointError(f"{layer} would have {count} experts. Check that config.json belongs to these weights.")

    # A gate that is missing from every expert must not pass for a model that has none.
    text = text_config(config)
    may_lack_gate = "mlp_hidden_act" in text or "relu2" in str(text.get("hidden_act"))
    has_gate = any("gate" in name.projections for name in matrices)
    layout = LayerLayout(
        name=layer, num_experts=count, hidden=hidden, intermediate=intermediate, gated=has_gate or not may_lack_gate
    )
    first_name, _ = entries[0]
    if re.fullmatch(r"w\d+", first_name.stored):
        layout = replace(layout, spelling=("w1", "w3", "w2"))
    return StoredLayer(layout, stacking, entries, dict(matrices), is_draft=_is_draft(layer, config))


def _usual_sizes(matrices: Mapping[ExpertName, Parts], stacking: Stacking) -> tuple[int, int] | None:
    """The (hidden, intermediate) of most matrices, so that a misshapen tensor is the one that gets named."""
    votes: Counter[tuple[int, int]] = Counter()
    for name, parts in matrices.items():
        for projection, shape in _shapes_of(name, parts, stacking):
            if shape and len(shape) == 2 and all(shape):
                outputs, inputs = shape
                votes[(outputs, inputs) if projection == "down" else (inputs, outputs)] += 1
    return max(votes, key=lambda sizes: votes[sizes], default=None)


def _experts_implied_by(name: ExpertName, tensor: StoredTensor) -> int:
    """The fewest experts that a layer with this tensor can have."""
    if name.expert is not None:
        return name.expert + 1
    return tensor.shape[0] if tensor.shape else 1


def _is_draft(layer: str, config: Json) -> bool:
    """A draft model's layers are named so, or are numbered on from the model's last."""
    if "mtp" in layer:
        return True
    key = layer_key(layer)
    count = text_config(config).get("num_hidden_layers")
    return bool(key and count and key.number >= count)


def _refuse_duplicates(entries: list[Entry]) -> None:
    """Refuses a tensor that is there under two spellings, or both alone and in a stack: loaders would differ."""
    seen: dict[tuple[str, object], dict[int | None, str]] = defaultdict(dict)
    for name, tensor in entries:
        role = SUFFIXES[name.suffix].role if name.suffix in SUFFIXES else name.suffix
        for projection in name.projections:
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
        stored_shape = parts[suffix].shape
        if suffix == "blocks" and len(stored_shape) == 3:
            rows, blocks, block_bytes = stored_shape
            stored_shape = (rows, blocks * block_bytes)
        if stacking.transposed:
            stored_shape = stored_shape[::-1]
        parts[suffix] = replace(parts[suffix], shape=stored_shape)
    shape = encodings.matrix_shape(parts)
    if name.projection != "gate_up":
        yield name.projection, shape
    elif not shape:
        yield "gate", shape
        yield "up", shape
    else:
        gate_rows = shape[0] // 2
        yield "gate", (gate_rows, *shape[1:])
        yield "up", (shape[0] - gate_rows, *shape[1:])


def _is_transposed(stacked: dict[str, StoredTensor], config: Json) -> bool:
    """Whether a layer's stacks, given by projection, are [experts, inputs, outputs].

    With E experts, hidden size H and intermediate size I, gate_up and down are [E, 2I, H] and [E, H, I], or transposed
    [E, H, 2I] and [E, I, H]. The two pairs differ even where one of the matrices is square.
    """
    if "down" not in stacked:
        return False
    _, rows, columns = stacked["down"].shape
    per_byte = 2 if is_packed(stacked["down"].dtype) else 1
    if "gate_up" in stacked:
        return stacked["gate_up"].shape[1:] == (columns // per_byte, 2 * per_byte * rows)
    text = text_config(config)
    hidden = text.get("moe_latent_size") or text.get("hidden_size")
    return columns == hidden and rows != hidden
