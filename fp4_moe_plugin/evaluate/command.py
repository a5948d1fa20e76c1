"""One run of `fp4-moe eval`."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fp4_moe_plugin.display import check_plot_path, new_figure, progress_bar, results_stream, table_lines
from fp4_moe_plugin.errors import printable
from fp4_moe_plugin.modeling.text import read_text

_DEFAULT_TOKENS = 4096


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
    from fp4_moe_plugin.evaluate.divergence import measure
    from fp4_moe_plugin.loading.options import Options
    from fp4_moe_plugin.modeling.tokenizer import FEWEST_TOKENS, Tokenizer

    formats = [Options(name).activations for name in dict.fromkeys(activations or ["auto"])]
    with results_stream() as stream:
        checkpoint, original = Checkpoint(model), Checkpoint(reference) if reference else None
        find_layers(checkpoint)  # a broken file is reported before a missing tokenizer
        tokenizer = Tokenizer(checkpoint)
        ids = tokenizer.first(text, most=(tokens or _DEFAULT_TOKENS) + 1, least=(tokens or FEWEST_TOKENS) + 1)
        with progress_bar("Evaluating", (len(ids) - 1) * (1 + len(formats))) as advance:
            results = list(measure(checkpoint, original, tokenizer, ids, formats, advance))
        rows = [["activations", "KL", "standard error", "top-1", "perplexity", "reference", "tokens"]]
        for r in results:
            perplexities = (f"{value:.3f}" for value in (r.perplexity, r.reference_perplexity))
            rows.append([r.activations, f"{r.kl:.4f}", f"{r.kl_se:.4f}", f"{r.top1:.1%}", *perplexities, str(r.tokens)])
        print(*_lines(results, rows, as_json), sep="\n", file=stream)
    notes = text.notes + tokenizer.notes
    if reference is None and all(result.activations == "bf16" for result in results):
        notes.append("With no --reference, the model under bf16 is its own reference, so the KL is 0.")
    for note in notes:
        print(printable(note), file=sys.stderr)
    if plot:
        _plot([(r.activations, r.kl, r.kl_se) for r in results], "KL from the reference, nats a token", plot)


def evaluate_tasks(
    model: str, server: str, tasks: Sequence[str], limit: int | None, as_json: bool, plot: Path | None
) -> None:
    from fp4_moe_plugin.evaluate.tasks import run_tasks

    check_plot_path(plot)
    with results_stream() as stream:
        scores = run_tasks(model, server, tasks, limit)
        rows = [["task", "metric", "value", "standard error", "samples"]]
        for s in scores:
            rows.append(
                [s.task, s.metric, f"{s.value:.4f}", "" if s.stderr is None else f"{s.stderr:.4f}", str(s.samples)]
            )
        print(*_lines(scores, rows, as_json), sep="\n", file=stream)
    if plot:
        _plot([(f"{s.task}\n{s.metric}", s.value, s.stderr or 0.0) for s in scores], "score", plot)


def _lines(results: Sequence[Any], rows: list[list[str]], as_json: bool) -> list[str]:
    return [json.dumps(asdict(result)) for result in results] if as_json else list(map(printable, table_lines(rows)))


def _plot(bars: list[tuple[str, float, float]], label: str, path: Path) -> None:
    names, values, errors = zip(*bars, strict=True)
    figure = new_figure(7, 1.2 + 0.5 * len(bars))
    axes = figure.subplots()
    axes.bar_label(axes.barh(range(len(bars)), values, xerr=errors, capsize=3), fmt="%.4f", padding=4)
    axes.set_yticks(range(len(bars)), names, parse_math=False)
    axes.set_xlabel(f"{label} (bars: one standard error)")
    axes.margins(x=0.15)
    axes.invert_yaxis()
    figure.savefig(path)
