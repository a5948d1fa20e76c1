"""The pictures of `fp4-moe eval --plot`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fp4_moe_plugin.display import new_figure
from fp4_moe_plugin.errors import printable
from fp4_moe_plugin.evaluate.results import TextResult

_KL_AXIS = "KL from the reference, nats a token"


class Bar(NamedTuple):
    label: str
    value: float
    standard_error: float


def plot_scores(path: Path, bars: Sequence[Bar], title: str) -> None:
    figure = new_figure(title, width=7, height=1.6 + 0.5 * len(bars))
    _draw_bars(figure.subplots(), bars, axis="score")
    figure.savefig(path)


def plot_divergences(path: Path, results: Sequence[TextResult], title: str) -> None:
    """A bar for each format of one model, or size against KL for several. Below that go the layers, if measured."""
    has_models = len({result.model for result in results}) > 1
    heights = [3.6 if has_models else 0.8 + 0.5 * len(results)]
    if results[0].layers is not None:
        heights += [2.6, 2.6]
    figure = new_figure(title, width=7, height=0.8 + sum(heights))
    first, *by_layer = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    if has_models:
        _draw_sizes(first, results)
    else:
        bars = [Bar(each.divergence.activations, each.divergence.kl, each.divergence.kl_se) for each in results]
        _draw_bars(first, bars, _KL_AXIS)
    if by_layer:
        kl_axes, routing_axes = by_layer
        _draw_layers(kl_axes, routing_axes, results)
    figure.savefig(path)


def _draw_bars(axes: Any, bars: Sequence[Bar], axis: str) -> None:
    places = range(len(bars))
    drawn = axes.barh(places, [bar.value for bar in bars], xerr=[bar.standard_error for bar in bars], capsize=3)
    axes.bar_label(drawn, fmt="%.4f", padding=4)
    axes.set_yticks(places, [printable(bar.label) for bar in bars], parse_math=False)
    axes.set_xlabel(f"{axis} (bars: one standard error)")
    axes.margins(x=0.15)
    axes.invert_yaxis()


def _draw_sizes(axes: Any, results: Sequence[TextResult]) -> None:
    points = [
        axes.errorbar(result.bytes / 1e9, result.divergence.kl, yerr=result.divergence.kl_se, fmt="o", capsize=3)
        for result in results
    ]
    floor = axes.axhline(max(result.noise_floor for result in results), color="grey", linestyle=":")
    _add_legend(axes, [*points, floor], [*map(_label, results), "noise floor"])
    axes.set(xlabel="Size of the weights, GB (bars: one standard error)", ylabel=_KL_AXIS, ylim=(0, None))


def _draw_layers(kl_axes: Any, routing_axes: Any, results: Sequence[TextResult]) -> None:
    lines = []
    for result in results:
        layers = result.layers or []
        routed = [(layer.layer, 100 * layer.rerouted) for layer in layers if layer.rerouted is not None]
        lines += kl_axes.plot([layer.layer for layer in layers], [layer.kl + layer.other_kl for layer in layers], "o-")
        routing_axes.plot([number for number, _ in routed], [share for _, share in routed], "o-")
    _add_legend(kl_axes, lines, list(map(_label, results)))
    for axes, label in ((kl_axes, "Estimated KL of the layer alone"), (routing_axes, "Tokens rerouted, %")):
        axes.set(xlabel="Layer", ylabel=label, ylim=(0, None))
        axes.locator_params(axis="x", integer=True)


def _label(result: TextResult) -> str:
    return printable(f"{result.name}, {result.divergence.activations}")


def _add_legend(axes: Any, handles: list[Any], labels: list[str]) -> None:
    for text in axes.legend(handles, labels, fontsize="small").get_texts():
        text.set_parse_math(False)
