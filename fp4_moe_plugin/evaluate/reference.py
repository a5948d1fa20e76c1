"""What a model is compared with, and whether it can be."""

from typing import NamedTuple

from torch import Tensor

from fp4_moe_plugin.checkpoint.config import text_config
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.modeling.tokenizer import Tokenizer, has_tokenizer


class Reference(NamedTuple):
    """is_the_model: the user named none, so it is the model's own FP4 weights with `bf16` activations."""

    checkpoint: Checkpoint
    is_the_model: bool


def require_same_tokens(tokenizer: Tokenizer, reference: Checkpoint, ids: Tensor) -> None:
    if has_tokenizer(reference) and not tokenizer.agrees_with(Tokenizer(reference), ids):
        raise InputError(
            "The model and the reference have different tokenizers, so their predictions cannot be compared. "
            "Give as --reference the model that this one was converted from."
        )


def require_comparable(model: Checkpoint, reference: Checkpoint) -> None:
    ours = text_config(model.config)
    theirs = text_config(reference.config)
    for key in ("model_type", "vocab_size", *(key for key in ours.keys() & theirs.keys() if "logit" in key)):
        if ours.get(key) != theirs.get(key):
            raise InputError(
                f"The model has {key} {ours.get(key)}, and the reference {theirs.get(key)}. "
                "Give as --reference the model that this one was converted from."
            )
