"""Progress bars, tables and pictures for the command line."""

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.progress import Progress

from fp4_moe_plugin.errors import InputError

_PICTURES = (".png", ".svg", ".pdf")


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """In a log, where it cannot move, the bar is shown only once the work is done."""
    console = Console(stderr=True)
    with Progress(console=console, redirect_stdout=False) as progress:
        task = progress.add_task(title, total=total)
        console.quiet = not console.is_terminal
        yield lambda amount: progress.advance(task, amount)
        console.quiet = False
        progress.update(task, completed=total)


@contextmanager
def results_stream() -> Iterator[TextIO]:
    """Standard output, for results alone: whatever libraries print there meanwhile goes to standard error."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", buffering=1) as results:
        os.dup2(2, 1)
        try:
            yield results
        finally:
            sys.stdout.flush()
            os.dup2(results.fileno(), 1)


def table_lines(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Never wrapped or cut to the terminal's width. The first column is set left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        yield "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])


def require_extra(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise InputError(f"This needs {module}. In the project's folder, run: pip install '.[{extra}]'")


def check_plot_path(path: Path | None) -> None:
    """Before the work, so that none is lost to a bad path."""
    if path is not None:
        require_extra("matplotlib", "plot")
        if path.suffix.lower() not in _PICTURES or not path.parent.is_dir():
            raise InputError(
                f"Cannot write a picture to {path}. Name a {', '.join(_PICTURES)} file in a folder that exists."
            )


def new_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")
