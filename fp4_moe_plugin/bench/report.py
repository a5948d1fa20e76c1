"""Timings as a table and as a picture."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fp4_moe_plugin.display import new_figure, table_lines


@dataclass(frozen=True)
class Timing:
    shape: str
    backend: str
    tokens: int
    us: float
    floor_us: float


def _by_shape(timings: Sequence[Timing]) -> dict[str, dict[str, list[Timing]]]:
    grouped: dict[str, dict[str, list[Timing]]] = defaultdict(lambda: defaultdict(list))
    for timing in timings:
        grouped[timing.shape][timing.backend].append(timing)
    return grouped


def timing_lines(timings: Sequence[Timing]) -> Iterator[str]:
    """Microseconds, each backend's distance from its floor, and the plugin's speed over vLLM's default."""
    speedups: dict[str, list[float]] = defaultdict(list)
    for shape, backends in _by_shape(timings).items():
        first = next(iter(backends.values()))
        rows, floors = [[f"{shape}, tokens", *(str(timing.tokens) for timing in first)]], None
        for backend, line in backends.items():
            if floors != (floors := [f"{timing.floor_us:.1f}" for timing in line]):
                rows.append(["floor, us", *floors])
            rows.append([f"{backend}, us", *(f"{timing.us:.1f}" for timing in line)])
            rows.append(["  time over floor", *(f"{timing.us / timing.floor_us:.2f}" for timing in line)])
            if backend.startswith("fp4_moe") and "auto" in backends:
                ratios = [peer.us / timing.us for peer, timing in zip(backends["auto"], line, strict=True)]
                rows.append(["  speed over auto", *(f"{ratio:.2f}x" for ratio in ratios)])
                speedups[backend] += ratios
        yield from (*table_lines(rows), "")
    for backend, ratios in speedups.items():
        yield f"{backend} over auto: geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x"


def plot_timings(timings: Sequence[Timing], title: str, path: Path) -> None:
    grouped = _by_shape(timings)
    figure = new_figure(4.5 * len(grouped), 4)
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
    figure.suptitle(title, fontsize="small")
    figure.savefig(path)
