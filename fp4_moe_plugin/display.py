"""Progress, tables and pictures for the command line."""

import importlib.util
import os
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.progress import Progress

from fp4_moe_plugin.errors import InputError, printable

_PICTURES = (".png", ".svg", ".pdf")
_TITLE_CHARACTERS_PER_INCH = 11
_PERCENT_PER_LINE = 10
_LONGEST_SILENCE = 60  # seconds between progress lines, so long as the work moves


class _ProgressLines:
    """Progress for a log, where a bar cannot move. Nothing is printed until some work is done."""

    def __init__(self, title: str, total: int) -> None:
        self._title = title
        self._total = total
        self._done = 0
        self._began = time.monotonic()
        self._last_time = self._began
        self._last_percent = 0

    def advance(self, amount: int) -> None:
        self._done += amount
        percent = min(100 * self._done // self._total, 99)  # 100 is for the end
        is_next_step = percent // _PERCENT_PER_LINE > self._last_percent // _PERCENT_PER_LINE
        if is_next_step or time.monotonic() - self._last_time >= _LONGEST_SILENCE:
            self.print_line(percent)

    def print_line(self, percent: int) -> None:
        self._last_percent = percent
        self._last_time = time.monotonic()
        print(f"{self._title}: {percent}% after {self._last_time - self._began:.0f} s", file=sys.stderr, flush=True)


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each amount of work done, out of `total`.

    It shows on standard error: on a terminal as a bar that goes away at the end, and elsewhere as lines.
    """
    console = Console(stderr=True)
    if console.is_interactive:
        with Progress(console=console, redirect_stdout=False, transient=True) as bar:
            task = bar.add_task(title, total=total)
            yield lambda amount: bar.advance(task, amount)
    else:
        lines = _ProgressLines(title, total)
        yield lines.advance
        lines.print_line(100)


@contextmanager
def results_stream() -> Iterator[TextIO]:
    """Standard output, for results alone: whatever libraries print there meanwhile goes to standard error."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", buffering=1, encoding=sys.stdout.encoding, errors="backslashreplace") as results:
        os.dup2(2, 1)
        try:
            yield results
        finally:
            sys.stdout.flush()
            os.dup2(results.fileno(), 1)


def table_line(cells: Sequence[str], widths: Sequence[int]) -> str:
    """One row, never wrapped or cut to the terminal's width. The first cell is set left, and the others right."""
    first, *others = cells
    return "  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])])


def table_lines(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """A whole table, with each column as wide as its widest cell."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for cells in rows:
        yield table_line(cells, widths)


def require_extra(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise InputError(f"This needs {module}. In the project's folder, run: pip install '.[{extra}]'")


def check_plot_path(path: Path | None) -> None:
    """Refuses a path that no picture can be written to. Call it before the work, so that none is lost."""
    if path is not None:
        require_extra("matplotlib", "plot")
        if path.suffix.lower() not in _PICTURES or not path.parent.is_dir():
            raise InputError(
                f"Cannot write a picture to {path}. Name a {', '.join(_PICTURES)} file in a folder that exists."
            )


def new_figure(title: str, width: float, height: float) -> Any:
    """A matplotlib figure, sized in inches. The title is shown as it is, and never read as mathematics."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), layout="constrained")
    characters = int(width * _TITLE_CHARACTERS_PER_INCH)
    lines = [textwrap.fill(line, characters, break_on_hyphens=False) for line in printable(title).split("\n")]
    figure.suptitle("\n".join(lines), fontsize="medium", parse_math=False)
    return figure
