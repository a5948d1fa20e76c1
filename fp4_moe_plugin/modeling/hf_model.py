"""A checkpoint as a Transformers model whose experts the caller supplies. No code of the checkpoint's is run."""

from pathlib import Path
from typing import Any, NamedTuple

import transformers
from safetensors.torch import load_file
from torch import Tensor

from fp4_moe_patches.transformers_experts import ExpertsSlot, slots_for_experts
from fp4_moe_plugin.audit import Audit
from fp4_moe_plugin.checkpoint.config import dtype_of
from fp4_moe_plugin.checkpoint.dense import PLAIN, declared_scale_block, decode_stored, is_plain, other_tensors
from fp4_moe_plugin.checkpoint.dialects.base import layer_key
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.errors import CheckpointError
from fp4_moe_plugin.modeling.skeleton import UnknownModel, class_and_config


class Hollow(NamedTuple):
    """A model with an empty slot in place of each layer's experts.

    slots: each with its stored layer.
    stored_names: by the name of each of the model's parameters, the checkpoint's name for it. A parameter that
        Transformers put together from several tensors, or cast, is not there.
    """

    model: Any
    slots: list[tuple[ExpertsSlot, StoredLayer]]
    stored_names: dict[str, str]


def load_whole(checkpoint: Checkpoint) -> Any:
    """An unquantized model, as Transformers itself runs it."""
    _audited_layers(checkpoint)
    return _from_pretrained(checkpoint, checkpoint.folder, use_safetensors=True)


def load_without_experts(checkpoint: Checkpoint) -> Hollow:
    """Tensors that are not quantized stay mapped from their files."""
    layers = {layer.layout.name: layer for layer in _audited_layers(checkpoint)}
    mapped: dict[Path, dict[str, Tensor]] = {}
    state = {}
    for name, parts in other_tensors(checkpoint, set(layers)).items():
        if not is_plain(parts):
            state[name] = decode_stored(name, parts, declared_scale_block(checkpoint)).to(dtype_of(checkpoint.config))
        else:
            path = parts[PLAIN].path
            if path not in mapped:
                mapped[path] = load_file(path)
            state[name] = mapped[path][name]
    with slots_for_experts():
        model = _from_pretrained(checkpoint, source=None, state_dict=state)
    by_key = {layer_key(name): layer for name, layer in layers.items()}
    slots = {name: module for name, module in model.named_modules() if isinstance(module, ExpertsSlot)}
    if lacking := [name for name in slots if layer_key(name) not in by_key]:
        raise CheckpointError(f"The checkpoint has no tensors for {lacking[0]}. Download or convert the model again.")
    name_at = {_place(tensor): name for name, tensor in state.items()}
    parameters = model.named_parameters(remove_duplicate=False)
    stored_names = {name: name_at[_place(tensor)] for name, tensor in parameters if _place(tensor) in name_at}
    return Hollow(model, [(slot, by_key[layer_key(name)]) for name, slot in slots.items()], stored_names)


def head_of(model: Any) -> Any:
    """The layer that gives the logits."""
    head = model.get_output_embeddings()
    if head is None:
        raise CheckpointError(
            f"{type(model).__name__} predicts no tokens, so it can neither write text nor be measured on any. "
            "Convert it without --size, and give gptq its text with --calibration."
        )
    return head


def _place(tensor: Tensor) -> tuple[object, ...]:
    """Equal for two tensors only if they are the same view of the same memory."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _audited_layers(checkpoint: Checkpoint) -> list[StoredLayer]:
    """The MoE layers. It refuses a faulty model, and one that Transformers cannot build."""
    audit = Audit(checkpoint)
    layers = audit.require_sound()
    try:
        audit.skeleton()
    except UnknownModel as error:
        raise CheckpointError(
            f"{error}, and a checkpoint's own code is never run. "
            "Convert without --calibration, and evaluate with --server."
        ) from None
    return layers


def _from_pretrained(checkpoint: Checkpoint, source: Path | None, **options: Any) -> Any:
    model_class, config = class_and_config(checkpoint.config)
    transformers.logging.disable_progress_bar()
    model, report = model_class.from_pretrained(
        source, config=config, dtype=dtype_of(checkpoint.config), output_loading_info=True, **options
    )
    if report["missing_keys"]:
        raise CheckpointError(
            f"Transformers found no {min(report['missing_keys'])} in {checkpoint.folder}, and would leave it random. "
            "It knows this model under other tensor names: convert without --calibration, and evaluate with --server."
        )
    return model.eval().requires_grad_(False)
