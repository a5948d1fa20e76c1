"""Evaluating models on one text, against one reference."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fp4_moe_plugin.checkpoint.config import declaration_of
from fp4_moe_plugin.checkpoint.files import Checkpoint, shared_name
from fp4_moe_plugin.checkpoint.layers import find_layers
from fp4_moe_plugin.display import progress
from fp4_moe_plugin.evaluate.divergence import Comparison
from fp4_moe_plugin.evaluate.losses import LayerMeter, worst_tokens
from fp4_moe_plugin.evaluate.reference import Reference, require_comparable, require_same_tokens
from fp4_moe_plugin.evaluate.results import TextResult
from fp4_moe_plugin.loading.options import Options
from fp4_moe_plugin.modeling.text import Text
from fp4_moe_plugin.modeling.tokenizer import FEWEST_TOKENS, Tokenizer

_DEFAULT_TOKENS = 4096


class Evaluation:
    def __init__(
        self, models: Sequence[str], reference: str | None, text: Text, tokens: int | None, activations: Sequence[str]
    ) -> None:
        """Checks every model, so that a bad one is refused before any has run. The arguments are the command's."""
        self._formats = [Options(name).activations for name in dict.fromkeys(activations or ["auto"])]
        self._models = {model: Checkpoint(model) for model in models}
        first = self._models[models[0]]
        self._reference = Reference(Checkpoint(reference) if reference else first, is_the_model=not reference)
        # A broken file is reported before a missing tokenizer.
        self._sizes = {model: _size_of(checkpoint) for model, checkpoint in self._models.items()}
        self.tokenizer = Tokenizer(first)
        self._ids = self.tokenizer.first(
            text, most=(tokens or _DEFAULT_TOKENS) + 1, least=(tokens or FEWEST_TOKENS) + 1
        )
        for checkpoint in self._models.values():
            declaration_of(checkpoint.config, checkpoint.quantization)  # refuses a model that cannot be served
            require_comparable(checkpoint, self._reference.checkpoint)
        for checkpoint in (self._reference.checkpoint, *self._models.values()):
            if checkpoint is not first:
                require_same_tokens(self.tokenizer, checkpoint, self._ids)

    def results(self, by_layer: bool) -> Iterator[TextResult]:
        """Each model with each format, as soon as it is measured."""
        predicted = len(self._ids) - 1
        with progress("Running the reference", predicted) as advance:
            comparison = Comparison(self._reference, self.tokenizer, self._ids, advance)
        for model, checkpoint in self._models.items():
            for format in self._formats:
                with progress(f"Evaluating {format}", predicted) as advance:
                    measurement = comparison.measure(checkpoint, format, advance)
                result = TextResult(
                    model=model,
                    name=shared_name(model),
                    bytes=self._sizes[model],
                    divergence=measurement.divergence,
                    noise_floor=comparison.noise_floor,
                )
                if by_layer:
                    meter = LayerMeter(checkpoint, format, self._reference)
                    with progress("Measuring the layers", max(1, len(measurement.rerouted))) as advance:
                        layers = meter.measure(comparison.windows, measurement, advance)
                    tokens = worst_tokens(measurement, self.tokenizer, self._ids)
                    result = replace(result, layers=layers, worst_tokens=tokens)
                yield result


def _size_of(checkpoint: Checkpoint) -> int:
    """The bytes of its tensors. Experts that become NVFP4 as they load count as that."""
    layers = find_layers(checkpoint)
    size = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    if checkpoint.quantization is None:
        size += sum(layer.layout.nvfp4_bytes - layer.nbytes for layer in layers)
    return size
