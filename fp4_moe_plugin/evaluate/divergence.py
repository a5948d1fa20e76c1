"""Paired KL divergence, top-1 agreement and perplexity, with the plugin's own experts inside Transformers.

One model is in memory at a time. Of the reference, only its output head and that head's inputs are kept, so
memory grows with tokens times the hidden size, and never with tokens times the vocabulary.
"""

import functools
import gc
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp4_moe_kernels.target import default_device
from fp4_moe_patches.transformers_experts import ExpertsSlot
from fp4_moe_plugin.checkpoint.config import declaration_of, text_config
from fp4_moe_plugin.checkpoint.dense import DenseExperts, fp8_block
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.conventions import activation_of
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.loading.load import build_experts
from fp4_moe_plugin.loading.options import Options
from fp4_moe_plugin.modeling.dense_moe import dense_moe
from fp4_moe_plugin.modeling.hf_model import load_whole, load_without_experts
from fp4_moe_plugin.modeling.tokenizer import Tokenizer, has_tokenizer
from fp4_moe_plugin.modeling.wide_products import WideProducts

_SCORED_AT_ONCE = 64
_LARGEST_LOSS = 700  # beyond it, the perplexity is too large for a float
_RUN = 64  # neighbouring tokens err together, so the standard error is taken over runs of this many


@dataclass(frozen=True)
class Divergence:
    """kl: the mean KL(reference || model) in nats a token. top1: the share of tokens where both agree."""

    activations: str
    kl: float
    kl_se: float
    top1: float
    perplexity: float
    reference_perplexity: float
    tokens: int


class Model:
    """A checkpoint on the device. `use` puts in its experts, with one activation format."""

    def __init__(self, checkpoint: Checkpoint, whole: bool = False) -> None:
        self.checkpoint, self.device = checkpoint, default_device()
        self.slots: list[tuple[ExpertsSlot, StoredLayer]] = []
        self.module: Any
        self.module, self.slots = (load_whole(checkpoint), []) if whole else load_without_experts(checkpoint)
        self.module.to(self.device)
        if whole and self.device.type == "cpu":  # its grouped product would pass `WideProducts` by
            self.module.set_experts_implementation("eager")

    def use(self, activations: str, quantize: bool = True) -> str:
        """The format that `activations` came to. Unless `quantize`, an unquantized layer stays as it is."""
        checkpoint, chosen = self.checkpoint, set()
        for slot, layer in self.slots:
            slot.__dict__.pop("experts", None)
            if layer.is_packed or (quantize and checkpoint.quantization is None):
                experts = build_experts(checkpoint, self._declaration, layer, Options(activations), self.device)
                slot.experts = experts.forward
                chosen.add(experts.activations)
            else:
                activation = activation_of(layer)
                slot.experts = functools.partial(dense_moe, DenseExperts(layer, fp8_block(checkpoint)).read, activation)
        return "+".join(sorted(chosen))

    @functools.cached_property
    def _declaration(self) -> Any:
        return declaration_of(self.checkpoint.config, self.checkpoint.quantization)

    def logits(self, window: Tensor, hook: Callable[..., Tensor | None]) -> Tensor:
        """`hook` is a forward hook on the output head."""
        with self.module.get_output_embeddings().register_forward_hook(hook), WideProducts():
            return self.module(input_ids=window.to(self.device), use_cache=False).logits


@torch.inference_mode()
def measure(
    checkpoint: Checkpoint,
    reference: Checkpoint | None,
    tokenizer: Tokenizer,
    ids: Tensor,
    formats: Sequence[str],
    advance: Callable[[int], None],
) -> Iterator[Divergence]:
    """Every token of `ids` but the first is predicted. With no `reference`, it is the model under `bf16`."""
    declaration_of(checkpoint.config, checkpoint.quantization)
    _require_comparable(checkpoint, reference or checkpoint)
    if reference is not None and has_tokenizer(reference) and not tokenizer.agrees_with(Tokenizer(reference), ids):
        raise InputError(
            "The model and the reference have different tokenizers, so their predictions cannot be compared. "
            "Give as --reference the model that this one was converted from."
        )
    windows = [tokenizer.with_prefix(part[None]) for part in ids[:-1].split(tokenizer.window)]
    model = Model(reference or checkpoint, whole=reference is not None and reference.quantization is None)
    model.use("bf16", quantize=reference is None)
    head, states = model.module.get_output_embeddings(), []
    for window in windows:
        model.logits(window, lambda _, inputs, __: states.append(inputs[0].cpu()))
        advance(window.shape[1] - len(tokenizer.prefix))
    if reference is not None:
        del model
        gc.collect()
        model = Model(checkpoint)

    for activations in formats:
        name = model.use(activations)
        scores: list[Tensor] = []
        for window, state, targets in zip(windows, states, ids[1:].split(tokenizer.window), strict=True):
            # The reference's logits ride along as a second sequence, to be scaled or capped as the model's are.
            with WideProducts():
                theirs = head(state.to(model.device))
            both = model.logits(window, lambda _, __, ours, theirs=theirs: torch.cat([ours, theirs]))
            parts = both[:, len(tokenizer.prefix) :].split(_SCORED_AT_ONCE, 1)
            scores += map(_score, parts, targets.to(model.device).split(_SCORED_AT_ONCE))
            advance(len(targets))
        yield _summarize(name, torch.cat(scores, dim=1))


def _require_comparable(model: Checkpoint, reference: Checkpoint) -> None:
    ours, theirs = text_config(model.config), text_config(reference.config)
    for key in ("model_type", "vocab_size", *(key for key in ours.keys() & theirs.keys() if "logit" in key)):
        if ours.get(key) != theirs.get(key):
            raise InputError(
                f"The model has {key} {ours.get(key)}, and the reference {theirs.get(key)}. "
                "Give as --reference the model that this one was converted from."
            )


def _score(logits: Tensor, targets: Tensor) -> Tensor:
    """[4, tokens]: KL, agreement, and the log-probability of the target under the model and the reference."""
    ours, theirs = logits.float().log_softmax(-1)
    kl = (theirs.exp() * (theirs - ours)).where(theirs > -torch.inf, 0.0).sum(1)
    right = (scores.gather(1, targets[:, None])[:, 0] for scores in (ours, theirs))
    return torch.stack([kl, ours.argmax(1) == theirs.argmax(1), *right]).double().cpu()


def _summarize(activations: str, scores: Tensor) -> Divergence:
    if not scores.isfinite().all():
        raise InputError(f"With {activations} activations the logits are not finite. Run fp4-moe check on both models.")
    tokens = scores.shape[1]
    runs = torch.stack([run.mean() for run in scores[0].tensor_split(max(min(tokens, 8), tokens // _RUN))])
    kl, top1, ours, theirs = scores.mean(1).tolist()
    for name, loss in ((f"With {activations} activations the model", -ours), ("The reference", -theirs)):
        if loss > _LARGEST_LOSS:
            raise InputError(
                f"{name} has a loss of {loss:.3g} nats a token, which no working model has. Run fp4-moe check on it."
            )
    return Divergence(
        activations=activations,
        kl=kl,
        kl_se=runs.std().item() / len(runs) ** 0.5,
        top1=top1,
        perplexity=math.exp(-ours),
        reference_perplexity=math.exp(-theirs),
        tokens=tokens,
    )
