"""The results of `fp4-moe eval`, as tables and as JSON."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, TextIO

from rich.filesize import decimal

from fp4_moe_plugin.checkpoint.dialects.base import Json
from fp4_moe_plugin.display import table_line, table_lines
from fp4_moe_plugin.errors import printable

if TYPE_CHECKING:  # these import Transformers, which bad input should not wait for
    from fp4_moe_plugin.evaluate.divergence import Divergence
    from fp4_moe_plugin.evaluate.losses import LayerLoss, TokenLoss

# Each column's heading and width. The widths are fixed, since a row is printed before the later ones are known.
_TEXT_COLUMNS = {
    "activations": 19,
    "KL": 7,
    "standard error": 14,
    "noise floor": 11,
    "top-1": 6,
    "perplexity": 10,
    "reference": 10,
    "tokens": 7,
}
TASK_COLUMNS = {"task": 24, "metric": 28, "value": 7, "standard error": 14, "samples": 7}


@dataclass(frozen=True)
class TextResult:
    """One model with one activation format. model: as the user gave it. name: the same, fit to be shared."""

    model: str
    name: str
    bytes: int
    divergence: "Divergence"
    noise_floor: float
    layers: "list[LayerLoss] | None" = None
    worst_tokens: "list[TokenLoss] | None" = None

    def as_json(self) -> Json:
        """docs/evaluating.md lists the fields."""
        fields = asdict(self)
        del fields["name"]
        return fields.pop("divergence") | {name: value for name, value in fields.items() if value is not None}


class Printer:
    """Prints each result at once: as a line of JSON, or as a table's row with the headings before the first."""

    def __init__(self, stream: TextIO, columns: dict[str, int], as_json: bool) -> None:
        self._stream = stream
        self._columns = columns
        self._as_json = as_json
        self._has_headings = False

    def print(self, result: Json, cells: Sequence[str], details: Sequence[str] = ()) -> None:
        """cells: the result as text, one for each column. details: lines that follow the row."""
        if self._as_json:
            print(json.dumps(result), file=self._stream)
            return
        widths = list(self._columns.values())
        if not self._has_headings:
            print(table_line(list(self._columns), widths), file=self._stream)
        self._has_headings = not details
        print(*map(printable, [table_line(cells, widths), *details]), sep="\n", file=self._stream)


class TextPrinter(Printer):
    """With several models, each row begins with its model and that model's size."""

    def __init__(self, stream: TextIO, models: Sequence[str], as_json: bool) -> None:
        self._names_models = len(models) > 1
        first_columns = {"model": max(5, *map(len, models)), "size": 11} if self._names_models else {}
        super().__init__(stream, first_columns | _TEXT_COLUMNS, as_json)

    def print_result(self, result: TextResult) -> None:
        divergence = result.divergence
        cells = [result.model, decimal(result.bytes, precision=3)] if self._names_models else []
        cells += [
            divergence.activations,
            f"{divergence.kl:.4f}",
            f"{divergence.kl_se:.4f}",
            f"{result.noise_floor:.4f}",
            f"{divergence.top1:.1%}",
            f"{divergence.perplexity:.3f}",
            f"{divergence.reference_perplexity:.3f}",
            str(divergence.tokens),
        ]
        details = []
        if result.layers is not None and result.worst_tokens is not None:
            details = ["", *_layer_lines(result.layers), "", *_token_lines(result.worst_tokens), ""]
        self.print(result.as_json(), cells, details)


def _layer_lines(layers: "list[LayerLoss]") -> Iterator[str]:
    total = sum(layer.kl + layer.other_kl for layer in layers)
    rows = [["layer", "experts", "their KL", "standard error", "other matrices' KL", "share", "rerouted"]]
    for layer in layers:
        rows.append(
            [
                str(layer.layer),
                layer.experts or "none",
                f"{layer.kl:.5f}",
                f"{layer.kl_se:.5f}",
                f"{layer.other_kl:.5f}",
                f"{(layer.kl + layer.other_kl) / total:.1%}" if total else "",
                "" if layer.rerouted is None else f"{layer.rerouted:.1%}",
            ]
        )
    yield from table_lines(rows)
    yield f"These estimates add up to {total:.4f}. They leave out the noise floor, and what rerouted tokens lose."


def _token_lines(tokens: "list[TokenLoss]") -> Iterator[str]:
    yield "The worst tokens:"
    for loss in tokens:
        yield f"  KL {loss.kl:.3f} at token {loss.position}: {loss.context!r} then {loss.token!r}"
        yield (
            f"    The reference gives it {loss.reference_probability:.1%} and picks {loss.reference_choice!r}. "
            f"The model gives it {loss.probability:.1%} and picks {loss.choice!r}."
        )
