"""What was learned about a checkpoint."""

from dataclasses import dataclass, field


@dataclass
class Findings:
    """Each entry is one line that begins with the name of a tensor or a layer, where there is one.

    problems: would make serving wrong, or stop it.
    doubts: would not, but hint at a bad export.
    unchecked: what could not be checked, and why.
    """

    problems: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    def extend(self, other: "Findings") -> None:
        self.problems += other.problems
        self.doubts += other.doubts
        self.unchecked += other.unchecked


def first_of(names: list[str]) -> str:
    """The first name, and how many more there are."""
    return names[0] if len(names) == 1 else f"{names[0]} (and {len(names) - 1} more)"
