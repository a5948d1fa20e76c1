"""The machine that a report is about."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Host:
    """gpu: its name, or None. capability: 90 for sm_90. versions: by name, of each package that is installed."""

    gpu: str | None
    capability: int
    free_gib: float
    driver: str | None
    cores: int
    python: str
    commit: str | None
    versions: dict[str, str]
