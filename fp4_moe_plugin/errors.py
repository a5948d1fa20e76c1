"""Errors that are the input's fault. The command line prints them without a traceback."""

from collections.abc import Sequence

_SHOWN = 8


class InputError(ValueError):
    """The message names the cause and the remedy."""


class CheckpointError(InputError):
    """A model's files cannot be served or converted as they are."""


def raise_problems(problems: Sequence[str], remedy: str) -> None:
    if problems:
        lines = [f"  {problem}" for problem in problems[:_SHOWN]]
        lines += [f"  ... and {len(problems) - _SHOWN} more"] * (len(problems) > _SHOWN)
        raise CheckpointError("\n".join(["The checkpoint's experts cannot be used:", *lines, remedy]))
