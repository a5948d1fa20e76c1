"""Paired KL divergence, top-1 agreement and perplexity, with the plugin's own experts inside Transformers.

One model is in memory at a time. Of the reference, only its output head and that head's inputs are kept, so
memory grows with tokens times the hidden size, and never with tokens times the vocabulary.
"""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4_moe_kernels import Fp4Experts
from fp4_moe_kernels.target import default_device
from fp4_moe_plugin.checkpoint.dialects.base import LayerKey
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.evaluate.hooks import disturb_last_bits, recording_routes, rerouted_shares
from fp4_moe_plugin.evaluate.reference import Reference
from fp4_moe_plugin.loading.model import build_model
from fp4_moe_plugin.loading.options import Options
from fp4_moe_plugin.modeling.hf_model import load_whole
from fp4_moe_plugin.modeling.tokenizer import Tokenizer
from fp4_moe_plugin.modeling.wide_products import WideProducts

_SCORED_AT_ONCE = 64
_LARGEST_LOSS = 700  # beyond it, the perplexity is too large for a float
_RUN = 64  # neighbouring tokens err together, so the standard error is taken over runs of this many
_FEWEST_RUNS = 8  # a short text gets shorter runs
_NOISE_WINDOWS = 4  # the noise floor is measured on so many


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


class Scores(NamedTuple):
    """Each is [tokens]. The `target` ones are log-probabilities of the true token, and the `choice` ones are ids."""

    kl: Tensor
    target: Tensor
    reference_target: Tensor
    choice: Tensor
    reference_choice: Tensor


class Measurement(NamedTuple):
    """rerouted: by layer, the share of tokens whose set of experts is not the reference's."""

    divergence: Divergence
    scores: Scores
    rerouted: dict[LayerKey | None, float]


def _load_reference(checkpoint: Checkpoint, device: torch.device) -> Any:
    """An unquantized one runs as Transformers itself runs it, and any other with 16-bit activations."""
    if checkpoint.quantization is not None:
        return build_model(checkpoint, Options("bf16"), device, is_reference=True)
    model = load_whole(checkpoint).to(device)
    if device.type == "cpu":  # its grouped product would pass `WideProducts` by
        model.set_experts_implementation("eager")
    return model


def _logits(model: Any, window: Tensor, hook: Callable[..., Tensor | None]) -> Tensor:
    """[1, tokens, vocabulary] for the ids `window`, [1, tokens]. `hook` is a forward hook on the output head."""
    with model.get_output_embeddings().register_forward_hook(hook), WideProducts():
        return model(input_ids=window.to(model.device), use_cache=False).logits


class Comparison:
    """A reference's predictions on one text, for models to be held against.

    windows: the text's ids, each [1, tokens], with the tokenizer's prefix.
    noise_floor: the KL of the reference from itself, when only the last bits of its experts' results differ.
    """

    @torch.inference_mode()
    def __init__(self, reference: Reference, tokenizer: Tokenizer, ids: Tensor, advance: Callable[[int], None]) -> None:
        """Runs the reference.

        ids: int64 [tokens]. Every token but the first is predicted.
        advance: is told how many more tokens have been predicted.
        """
        self._prefix_length = len(tokenizer.prefix)
        self.windows = [tokenizer.with_prefix(part[None]) for part in ids[:-1].split(tokenizer.window)]
        self._targets = ids[1:].split(tokenizer.window)
        self._device = default_device()
        gc.collect()  # an earlier model is in reference cycles
        if reference.is_the_model:
            model = build_model(reference.checkpoint, Options("bf16"), self._device)
        else:
            model = _load_reference(reference.checkpoint, self._device)
        self._reference_head = model.get_output_embeddings()
        self._head_inputs: list[Tensor] = []  # the reference's, [1, tokens, hidden] for each window
        with recording_routes(model) as self._routes:
            for window, targets in zip(self.windows, self._targets, strict=True):
                _logits(model, window, lambda _head, inputs, _output: self._head_inputs.append(inputs[0].cpu()))
                advance(len(targets))
        disturb_last_bits(model)
        self.noise_floor = self._scores(model, _NOISE_WINDOWS, advance=lambda _tokens: None).kl.mean().item()

    @torch.inference_mode()
    def measure(self, checkpoint: Checkpoint, activations: str, advance: Callable[[int], None]) -> Measurement:
        gc.collect()
        model = build_model(checkpoint, Options(activations), self._device)
        chosen = {module.activations for module in model.modules() if isinstance(module, Fp4Experts)}
        with recording_routes(model) as routes:
            scores = self._scores(model, len(self.windows), advance)
        return Measurement(_summarize("+".join(sorted(chosen)), scores), scores, rerouted_shares(routes, self._routes))

    def _scores(self, model: Any, num_windows: int, advance: Callable[[int], None]) -> Scores:
        parts: list[Scores] = []
        for window, head_input, targets in zip(
            self.windows[:num_windows], self._head_inputs, self._targets, strict=False
        ):
            logits = self._both_logits(model, window, head_input)[:, self._prefix_length :]
            targets = targets.to(self._device)
            parts += map(_score, logits.split(_SCORED_AT_ONCE, dim=1), targets.split(_SCORED_AT_ONCE))
            advance(len(targets))
        return Scores(*(torch.cat(field).cpu() for field in zip(*parts, strict=True)))

    def _both_logits(self, model: Any, window: Tensor, head_input: Tensor) -> Tensor:
        """[2, tokens, vocabulary]: the model's, and then the reference's."""
        with WideProducts():
            theirs = self._reference_head(head_input.to(self._device))
        # The reference's logits ride along as a second sequence, to be scaled or capped as the model's are.
        return _logits(model, window, lambda _head, _inputs, ours: torch.cat([ours, theirs]))


def _score(logits: Tensor, targets: Tensor) -> Scores:
    """logits: [2, tokens, vocabulary], the model's and the reference's. targets: int64 [tokens]."""
    ours, theirs = logits.float().log_softmax(-1)
    return Scores(
        kl=(theirs.exp() * (theirs - ours)).where(theirs > -torch.inf, 0.0).sum(1).double(),
        target=ours.gather(1, targets[:, None])[:, 0].double(),
        reference_target=theirs.gather(1, targets[:, None])[:, 0].double(),
        choice=ours.argmax(1),
        reference_choice=theirs.argmax(1),
    )


def standard_error(values: Tensor) -> float:
    """Of the mean of values [tokens], in the order of the text."""
    num_runs = max(min(len(values), _FEWEST_RUNS), len(values) // _RUN)
    runs = torch.stack([run.mean() for run in values.tensor_split(num_runs)])
    return runs.std().item() / num_runs**0.5


def _summarize(activations: str, scores: Scores) -> Divergence:
    if not all(field.isfinite().all() for field in scores):
        raise InputError(f"With {activations} activations the logits are not finite. Run fp4-moe check on both models.")
    loss = -scores.target.mean().item()
    reference_loss = -scores.reference_target.mean().item()
    for name, value in ((f"With {activations} activations the model", loss), ("The reference", reference_loss)):
        if value > _LARGEST_LOSS:
            raise InputError(
                f"{name} has a loss of {value:.3g} nats a token, which no working model has. Run fp4-moe check on it."
            )
    return Divergence(
        activations=activations,
        kl=scores.kl.mean().item(),
        kl_se=standard_error(scores.kl),
        top1=(scores.choice == scores.reference_choice).double().mean().item(),
        perplexity=math.exp(loss),
        reference_perplexity=math.exp(reference_loss),
        tokens=len(scores.kl),
    )
