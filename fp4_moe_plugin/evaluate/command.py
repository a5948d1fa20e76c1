"""One run of `fp4-moe eval`."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TextIO

from fp4_moe_plugin.display import check_plot_path, new_figure, progress, results_stream, table_line
from fp4_moe_plugin.errors import printable
from fp4_moe_plugin.modeling.text import read_text

_DEFAULT_TOKENS = 4096
# Each column's heading and width. The widths are fixed, since a row is printed before the later ones are known.
_TEXT_COLUMNS = {
    "activations": 19,
    "KL": 7,
    "standard error": 14,
    "top-1": 6,
    "perplexity": 10,
    "reference": 10,
    "tokens": 7,
}
_TASK_COLUMNS = {"task": 24, "metric": 28, "value": 7, "standard error": 14, "samples": 7}


@dataclass(frozen=True)
class _Bar:
    label: str
    value: float
    standard_error: float


class _Printer:
    """Prints each result at once: as a line of JSON, or as a table's row with the headings before the first."""

    def __init__(self, stream: TextIO, columns: dict[str, int], as_json: bool) -> None:
        self._stream = stream
        self._columns = columns
        self._as_json = as_json
        self._has_headings = False

    def print(self, result: Any, cells: Sequence[str]) -> None:
        """result: a dataclass. cells: the same as text, one for each column."""
        if self._as_json:
            print(json.dumps(asdict(result)), file=self._stream)
            return
        widths = list(self._columns.values())
        if not self._has_headings:
            print(table_line(list(self._columns), widths), file=self._stream)
            self._has_headings = True
        print(printable(table_line(cells, widths)), file=self._stream)


def evaluate_text(
    model: str,
    *,
    reference: str | None,
    path: Path,
    fields: Sequence[str],
    tokens: int | None,
    activations: Sequence[str],
    as_json: bool,
    plot: Path | None,
) -> None:
    check_plot_path(plot)
    text = read_text(path, fields)
    from fp4_moe_plugin.checkpoint.files import Checkpoint
    from fp4_moe_plugin.checkpoint.layers import find_layers
    from fp4_moe_plugin.evaluate.divergence import Comparison
    from fp4_moe_plugin.loading.options import Options
    from fp4_moe_plugin.modeling.tokenizer import FEWEST_TOKENS, Tokenizer

    formats = [Options(name).activations for name in dict.fromkeys(activations or ["auto"])]
    with results_stream() as stream:
        checkpoint = Checkpoint(model)
        original = Checkpoint(reference) if reference else None
        find_layers(checkpoint)  # a broken file is reported before a missing tokenizer
        tokenizer = Tokenizer(checkpoint)
        ids = tokenizer.first(text, most=(tokens or _DEFAULT_TOKENS) + 1, least=(tokens or FEWEST_TOKENS) + 1)
        predicted = len(ids) - 1
        with progress("Running the reference", predicted) as advance:
            comparison = Comparison(checkpoint, original, tokenizer, ids, advance)
        printer = _Printer(stream, _TEXT_COLUMNS, as_json)
        results = []
        for format in formats:
            with progress(f"Evaluating {format}", predicted) as advance:
                result = comparison.measure(format, advance)
            results.append(result)
            cells = [
                result.activations,
                f"{result.kl:.4f}",
                f"{result.kl_se:.4f}",
                f"{result.top1:.1%}",
                f"{result.perplexity:.3f}",
                f"{result.reference_perplexity:.3f}",
                str(result.tokens),
            ]
            printer.print(result, cells)
    notes = text.notes + tokenizer.notes
    if reference is None and all(result.activations == "bf16" for result in results):
        notes.append("With no --reference, the model under bf16 is its own reference, so the KL is 0.")
    for note in notes:
        print(printable(note), file=sys.stderr)
    if plot:
        against = _model_name(reference) if reference else "itself with bf16 activations"
        bars = [_Bar(result.activations, result.kl, result.kl_se) for result in results]
        _plot(plot, bars, title=f"{_model_name(model)}\nagainst {against}", axis="KL from the reference, nats a token")


def evaluate_tasks(
    model: str, *, server: str, tasks: Sequence[str], limit: int | None, as_json: bool, plot: Path | None
) -> None:
    from fp4_moe_plugin.evaluate.tasks import run_tasks

    check_plot_path(plot)
    bars = []
    with results_stream() as stream:
        printer = _Printer(stream, _TASK_COLUMNS, as_json)
        for score in run_tasks(model, server, tasks, limit):
            standard_error = "" if score.stderr is None else f"{score.stderr:.4f}"
            printer.print(score, [score.task, score.metric, f"{score.value:.4f}", standard_error, str(score.samples)])
            bars.append(_Bar(f"{score.task}\n{score.metric}", score.value, score.stderr or 0.0))
    if plot:
        _plot(plot, bars, title=_model_name(model), axis="score")


def _model_name(model: str) -> str:
    """A model's Hugging Face name, or its folder's own name: a picture gets shared, and should hold no path."""
    from fp4_moe_plugin.checkpoint.files import hub_name

    folder = Path(model).expanduser()
    if not folder.is_dir():
        return model
    return hub_name(folder) or folder.resolve().name


def _plot(path: Path, bars: list[_Bar], title: str, axis: str) -> None:
    figure = new_figure(title, width=7, height=1.6 + 0.5 * len(bars))
    axes = figure.subplots()
    places = range(len(bars))
    drawn = axes.barh(places, [bar.value for bar in bars], xerr=[bar.standard_error for bar in bars], capsize=3)
    axes.bar_label(drawn, fmt="%.4f", padding=4)
    axes.set_yticks(places, [printable(bar.label) for bar in bars], parse_math=False)
    axes.set_xlabel(f"{axis} (bars: one standard error)")
    axes.margins(x=0.15)
    axes.invert_yaxis()
    figure.savefig(path)
