"""One run of `fp4-moe eval`."""

import math
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from fp4_moe_plugin.display import check_plot_path, results_stream
from fp4_moe_plugin.errors import InputError, printable
from fp4_moe_plugin.evaluate.plots import Bar, plot_divergences, plot_scores
from fp4_moe_plugin.evaluate.results import TASK_COLUMNS, Printer, TextPrinter
from fp4_moe_plugin.modeling.text import read_text


def evaluate_text(
    models: Sequence[str],
    *,
    reference: str | None,
    path: Path,
    fields: Sequence[str],
    tokens: int | None,
    activations: Sequence[str],
    by_layer: bool,
    max_kl: float | None,
    as_json: bool,
    plot: Path | None,
) -> None:
    check_plot_path(plot)
    if max_kl is not None and not 0 <= max_kl < math.inf:
        raise InputError(f"--max-kl takes nats a token, such as 0.05, not {max_kl:g}.")
    models = list(dict.fromkeys(models))
    if len(models) > 1 and reference is None:
        raise InputError("Several models need a --reference, or each would be compared only with itself.")
    text = read_text(path, fields)
    from fp4_moe_plugin.checkpoint.files import shared_name
    from fp4_moe_plugin.evaluate.on_text import Evaluation

    results = []
    with results_stream() as stream:
        evaluation = Evaluation(models, reference, text, tokens, activations)
        printer = TextPrinter(stream, models, as_json)
        for result in evaluation.results(by_layer):
            printer.print_result(result)
            results.append(result)
    notes = text.notes + evaluation.tokenizer.notes
    if reference is None and all(result.divergence.activations == "bf16" for result in results):
        notes.append("With no --reference, the model under bf16 is its own reference, so the KL is 0.")
    for note in notes:
        print(printable(note), file=sys.stderr)
    if plot:
        subject = results[0].name if len(models) == 1 else f"{len(models)} models"
        against = shared_name(reference) if reference else "itself with bf16 activations"
        plot_divergences(plot, results, title=f"{subject}\nagainst {against}")
    above = [result for result in results if max_kl is not None and result.divergence.kl > max_kl]
    if above:
        named = [f"{each.model} with {each.divergence.activations} ({each.divergence.kl:.4g})" for each in above]
        raise InputError(f"the KL is above --max-kl {max_kl:g} for {', '.join(named)}.")


def evaluate_tasks(
    model: str, *, server: str, tasks: Sequence[str], limit: int | None, as_json: bool, plot: Path | None
) -> None:
    from fp4_moe_plugin.evaluate.tasks import run_tasks

    check_plot_path(plot)
    bars = []
    with results_stream() as stream:
        printer = Printer(stream, TASK_COLUMNS, as_json)
        for score in run_tasks(model, server, tasks, limit):
            standard_error = "" if score.stderr is None else f"{score.stderr:.4f}"
            cells = [score.task, score.metric, f"{score.value:.4f}", standard_error, str(score.samples)]
            printer.print(asdict(score), cells)
            bars.append(Bar(f"{score.task}\n{score.metric}", score.value, score.stderr or 0.0))
    if plot:
        from fp4_moe_plugin.checkpoint.files import shared_name

        plot_scores(plot, bars, title=shared_name(model))
