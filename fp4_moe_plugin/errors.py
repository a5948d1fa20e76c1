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
    """The text with its control characters escaped. Messages quote a model's files, which must not steer a terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def raise_problems(problems: Sequence[str], remedy: str, subject: str = "The checkpoint's experts") -> None:
    """Raises a `CheckpointError` that lists the first few problems, if there are any."""
    if not problems:
        return
    lines = [f"  {problem}" for problem in problems[:_SHOWN]]
    if len(problems) > _SHOWN:
        lines.append(f"  ... and {len(problems) - _SHOWN} more")
    raise CheckpointError("\n".join([f"{subject} cannot be used:", *lines, remedy]))
