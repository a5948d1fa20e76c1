"""Timings as a table and as a picture."""

import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fp4_moe_plugin.display import new_figure, table_lines

LLAMA_CPP = "llama.cpp"


@dataclass(frozen=True)
class Timing:
    shape: str
    backend: str
    tokens: int
    us: float
    floor_us: float


def is_ours(backend: str) -> bool:
    return backend.startswith("fp4_moe-")


def note(message: str) -> None:
    """What a reader of the figures should know. It stays apart from them, on standard error."""
    print(f"fp4-moe: {message}", file=sys.stderr)


def _by_shape(timings: Sequence[Timing]) -> dict[str, dict[str, list[Timing]]]:
    grouped: dict[str, dict[str, list[Timing]]] = defaultdict(lambda: defaultdict(list))
    for timing in timings:
        grouped[timing.shape][timing.backend].append(timing)
    return grouped


def timing_lines(timings: Sequence[Timing]) -> Iterator[str]:
    yield from shape_tables(timings)
    yield from mean_lines(timings)


def shape_tables(timings: Sequence[Timing]) -> Iterator[str]:
    """Microseconds, each backend's distance from its floor, and the plugin's speed over each peer.

    A run that stopped early leaves dashes, and its means cover the cells that both sides have.
    """
    for shape, backends in _by_shape(timings).items():
        yield from table_lines(list(_rows(shape, backends, speedups=defaultdict(list))))
        yield ""


def mean_lines(timings: Sequence[Timing]) -> Iterator[str]:
    """The plugin's speed over each peer, across all shapes."""
    speedups: dict[str, list[float]] = defaultdict(list)
    for shape, backends in _by_shape(timings).items():
        list(_rows(shape, backends, speedups))
    for pair, ratios in speedups.items():
        yield f"{pair}: geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x"


def _rows(shape: str, backends: dict[str, list[Timing]], speedups: dict[str, list[float]]) -> Iterator[list[str]]:
    """One shape's table. Its ratios are added to `speedups`."""
    columns = sorted({timing.tokens for line in backends.values() for timing in line})

    def row(label: str, by_tokens: dict[int, float], form: str) -> list[str]:
        return [label, *(form.format(by_tokens[tokens]) if tokens in by_tokens else "-" for tokens in columns)]

    yield [f"{shape}, tokens", *map(str, columns)]
    peers = [backend for backend in backends if not is_ours(backend)]
    shown_floors: dict[int, float] = {}
    for backend, line in backends.items():
        times = {timing.tokens: timing.us for timing in line}
        floors = {timing.tokens: timing.floor_us for timing in line}
        if not floors.items() <= shown_floors.items():
            shown_floors = floors
            yield row("floor, us", floors, "{:.1f}")
        yield row(f"{backend}, us", times, "{:.1f}")
        yield row("  time over floor", {tokens: us / floors[tokens] for tokens, us in times.items()}, "{:.2f}")
        if not is_ours(backend):
            continue
        for peer in peers:
            ratios = {cell.tokens: cell.us / times[cell.tokens] for cell in backends[peer] if cell.tokens in times}
            if ratios:
                speedups[f"{backend} over {peer}"].extend(ratios.values())
                yield row(f"  speed over {peer}", ratios, "{:.2f}x")


def plot_timings(timings: Sequence[Timing], title: str, path: Path) -> None:
    grouped = _by_shape(timings)
    figure = new_figure(f"One MoE layer of {' and '.join(grouped)}\n{title}", width=4.5 * len(grouped), height=4.4)
    for axes, (shape, backends) in zip(
        figure.subplots(1, len(grouped), squeeze=False)[0], grouped.items(), strict=True
    ):
        floors = set()
        for backend, line in backends.items():
            axes.loglog([timing.tokens for timing in line], [timing.us for timing in line], "o-", label=backend)
            floors.add(tuple((timing.tokens, timing.floor_us) for timing in line))
        for index, floor in enumerate(floors):
            axes.loglog(*zip(*floor, strict=True), "--", color="gray", label=None if index else "floor")
        axes.set(title=shape, xlabel="tokens", ylabel="microseconds")
        axes.set_xticks(ticks := [timing.tokens for timing in line], map(str, ticks))
        axes.set_xticks([], minor=True)
        axes.legend(fontsize="small")
    figure.savefig(path)
