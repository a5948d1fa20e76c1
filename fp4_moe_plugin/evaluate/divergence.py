"""Paired KL divergence, top-1 agreement and perplexity, with the plugin's own experts inside Transformers.

One model is in memory at a time. Of the reference, only its output head and that head's inputs are kept, so
memory grows with tokens times the hidden size, and never with tokens times the vocabulary.
"""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp4_moe_kernels import Fp4Experts
from fp4_moe_kernels.target import default_device
from fp4_moe_plugin.checkpoint.config import declaration_of, text_config
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.loading.model import build_model, load_model
from fp4_moe_plugin.loading.options import Options
from fp4_moe_plugin.modeling.hf_model import load_whole
from fp4_moe_plugin.modeling.tokenizer import Tokenizer, has_tokenizer
from fp4_moe_plugin.modeling.wide_products import WideProducts

_SCORED_AT_ONCE = 64
_LARGEST_LOSS = 700  # beyond it, the perplexity is too large for a float
_RUN = 64  # neighbouring tokens err together, so the standard error is taken over runs of this many
_FEWEST_RUNS = 8  # a short text gets shorter runs


@dataclass(frozen=True)
class Divergence:
    """How far a model is from its reference, with one activation format.

    kl: the mean KL(reference || model) in nats a token. kl_se: its standard error.
    top1: the share of tokens where both find the same one likeliest.
    """

    activations: str
    kl: float
    kl_se: float
    top1: float
    perplexity: float
    reference_perplexity: float
    tokens: int


def _load_reference(checkpoint: Checkpoint, device: torch.device) -> Any:
    """An unquantized one runs as Transformers itself runs it, and any other with 16-bit activations."""
    if checkpoint.quantization is not None:
        return build_model(checkpoint, Options("bf16"), device)
    model = load_whole(checkpoint).to(device)
    if device.type == "cpu":  # its grouped product would pass `WideProducts` by
        model.set_experts_implementation("eager")
    return model


def _logits(model: Any, window: Tensor, hook: Callable[..., Tensor | None]) -> Tensor:
    """[1, tokens, vocabulary] for the ids `window`, [1, tokens]. `hook` is a forward hook on the output head."""
    with model.get_output_embeddings().register_forward_hook(hook), WideProducts():
        return model(input_ids=window.to(model.device), use_cache=False).logits


class Comparison:
    """A model beside its reference's predictions on one text."""

    @torch.inference_mode()
    def __init__(
        self,
        checkpoint: Checkpoint,
        reference: Checkpoint | None,
        tokenizer: Tokenizer,
        ids: Tensor,
        advance: Callable[[int], None],
    ) -> None:
        """Runs the reference.

        reference: if None, it is the model itself with `bf16` activations.
        ids: int64 [tokens]. Every token but the first is predicted.
        advance: is told how many more tokens have been predicted.
        """
        declaration_of(checkpoint.config, checkpoint.quantization)  # refuses a model that cannot be served
        if reference is not None:
            _require_comparable(checkpoint, reference)
            _require_same_tokens(tokenizer, reference, ids)
        self._prefix_length = len(tokenizer.prefix)
        self._windows = [tokenizer.with_prefix(part[None]) for part in ids[:-1].split(tokenizer.window)]
        self._targets = ids[1:].split(tokenizer.window)

        self._checkpoint = checkpoint
        self._device = default_device()
        if reference is None:
            model = load_model(checkpoint.folder, "bf16", self._device)
        else:
            model = _load_reference(reference, self._device)
        self._reference_head = model.get_output_embeddings()
        self._head_inputs: list[Tensor] = []  # the reference's, [1, tokens, hidden] for each window
        for window, targets in zip(self._windows, self._targets, strict=True):
            _logits(model, window, lambda _head, inputs, _output: self._head_inputs.append(inputs[0].cpu()))
            advance(len(targets))

    @torch.inference_mode()
    def measure(self, activations: str, advance: Callable[[int], None]) -> Divergence:
        gc.collect()  # the last model is in reference cycles
        model = load_model(self._checkpoint.folder, activations, self._device)
        chosen = {module.activations for module in model.modules() if isinstance(module, Fp4Experts)}
        scores: list[Tensor] = []
        for window, head_input, targets in zip(self._windows, self._head_inputs, self._targets, strict=True):
            logits = self._both_logits(model, window, head_input)[:, self._prefix_length :]
            targets = targets.to(self._device)
            scores += map(_score, logits.split(_SCORED_AT_ONCE, dim=1), targets.split(_SCORED_AT_ONCE))
            advance(len(targets))
        return _summarize("+".join(sorted(chosen)), torch.cat(scores, dim=1))

    def _both_logits(self, model: Any, window: Tensor, head_input: Tensor) -> Tensor:
        """[2, tokens, vocabulary]: the model's, and then the reference's."""
        with WideProducts():
            theirs = self._reference_head(head_input.to(self._device))
        # The reference's logits ride along as a second sequence, to be scaled or capped as the model's are.
        return _logits(model, window, lambda _head, _inputs, ours: torch.cat([ours, theirs]))


def _require_same_tokens(tokenizer: Tokenizer, reference: Checkpoint, ids: Tensor) -> None:
    if has_tokenizer(reference) and not tokenizer.agrees_with(Tokenizer(reference), ids):
        raise InputError(
            "The model and the reference have different tokenizers, so their predictions cannot be compared. "
            "Give as --reference the model that this one was converted from."
        )


def _require_comparable(model: Checkpoint, reference: Checkpoint) -> None:
    ours = text_config(model.config)
    theirs = text_config(reference.config)
    for key in ("model_type", "vocab_size", *(key for key in ours.keys() & theirs.keys() if "logit" in key)):
        if ours.get(key) != theirs.get(key):
            raise InputError(
                f"The model has {key} {ours.get(key)}, and the reference {theirs.get(key)}. "
                "Give as --reference the model that this one was converted from."
            )


def _score(logits: Tensor, targets: Tensor) -> Tensor:
    """logits: [2, tokens, vocabulary], the model's and the reference's. targets: int64 [tokens].

    Returns FP64 [4, tokens]: KL, agreement, and the target's log-probability under the model and under the reference.
    """
    ours, theirs = logits.float().log_softmax(-1)
    kl = (theirs.exp() * (theirs - ours)).where(theirs > -torch.inf, 0.0).sum(1)
    right = (scores.gather(1, targets[:, None])[:, 0] for scores in (ours, theirs))
    return torch.stack([kl, ours.argmax(1) == theirs.argmax(1), *right]).double().cpu()


def _summarize(activations: str, scores: Tensor) -> Divergence:
    if not scores.isfinite().all():
        raise InputError(f"With {activations} activations the logits are not finite. Run fp4-moe check on both models.")
    tokens = scores.shape[1]
    num_runs = max(min(tokens, _FEWEST_RUNS), tokens // _RUN)
    runs = torch.stack([run.mean() for run in scores[0].tensor_split(num_runs)])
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
