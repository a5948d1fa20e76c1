"""Errors that are the input's fault. The command line prints them without a traceback."""

from collections.abc import Sequence

_SHOWN = 8


class InputError(ValueError):
    """The message names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class CheckpointError(InputError):
    """A model's files cannot be served or converted as they are."""


class LayoutError(CheckpointError):
    """The files may be sound, but they hold no experts in a form that is known here."""


def printable(text: str) -> str:
    """Messages quote a model's files, whose control characters must not reach a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def raise_problems(problems: Sequence[str], remedy: str, subject: str = "The checkpoint's experts") -> None:
    if problems:
        lines = [f"  {problem}" for problem in problems[:_SHOWN]]
        lines += [f"  ... and {len(problems) - _SHOWN} more"] * (len(problems) > _SHOWN)
        raise CheckpointError("\n".join([f"{subject} cannot be used:", *lines, remedy]))
