"""A step of the report: one process group, its results so far, and what they amount to."""

import contextlib
import enum
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fp4_moe_plugin.gpu_report.environment import ROOT

GRACE_SECONDS = 7  # an interrupted test takes up to five to stop its server
RECORDS_VARIABLE = "FP4_MOE_RECORDS"

Record = dict[str, Any]


class Status(enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    INCOMPLETE = "incomplete"  # it ended by itself, but skipped something
    CUT_SHORT = "cut short"
    NOT_RUN = "not run"
    RUNNING = "running"


@dataclass
class StepResult:
    """What a step's records say. `gaps` are what should have been checked and was not; `table` is preformatted."""

    summary: str = ""
    failures: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    table: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Step:
    """One command of the report.

    name: what its files are called, and what report.json calls it.
    read: turns the records that it has written so far into a result.
    prints_records: its standard output is JSON Lines. Otherwise it writes them to the file in FP4_MOE_RECORDS.
    is_check: if not, it only saves later steps some time. It ends with the checks beside it and decides nothing.
    obstacle: why it cannot run here.
    """

    name: str
    title: str
    command: Sequence[str]
    read: Callable[[list[Record]], StepResult]
    description: str = ""
    prints_records: bool = True
    is_check: bool = True
    obstacle: str | None = None


@dataclass(frozen=True)
class Stage:
    """Steps that run at once. `ends_by` is a fraction of the whole time limit, so spare time passes to later stages."""

    steps: Sequence[Step]
    ends_by: float


@dataclass(frozen=True)
class Outcome:
    status: Status
    result: StepResult
    records: list[Record]


class Run:
    """One step's process. It leads a process group of its own, and no other process is ever signalled."""

    def __init__(self, step: Step, logs: Path) -> None:
        self.step = step
        self.log = logs / f"{step.name}.log"
        self.records_file = logs / f"{step.name}.jsonl"
        self.seconds = 0.0
        self.exit_status: int | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._began = 0.0
        self._has_ended = False
        self._cut_because: str | None = None
        self._size_at_the_cut: dict[Path, int] = {}
        for earlier in (self.log, self.records_file):
            earlier.unlink(missing_ok=True)

    def start(self, environment: Mapping[str, str]) -> None:
        if self.step.obstacle is not None:
            return
        self._began = time.monotonic()
        with self.log.open("wb") as log, self.records_file.open("wb") as records:
            self._process = subprocess.Popen(
                self.step.command,
                cwd=ROOT,
                env={**environment, RECORDS_VARIABLE: str(self.records_file)},
                stdin=subprocess.DEVNULL,
                stdout=records if self.step.prints_records else log,
                stderr=log,
                start_new_session=True,
            )

    def poll(self) -> bool:
        """Whether it still runs. Once it has exited, whatever it left in its group is killed."""
        if self._process is None or self._has_ended:
            return False
        self.seconds = time.monotonic() - self._began
        # Until it is reaped, its id cannot pass to another process or group.
        if os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
            return True
        self.kill()
        return False

    def interrupt(self, reason: str) -> None:
        """Sends it SIGINT. What it writes from now on is not read, since an interrupt makes failures of its own."""
        self._cut_because = reason
        self._size_at_the_cut = {path: path.stat().st_size for path in (self.log, self.records_file)}
        self._signal(signal.SIGINT)

    def kill(self) -> None:
        if self._process is None or self._has_ended:
            return
        self._signal(signal.SIGKILL)
        self._has_ended = True
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver may never exit
            self.exit_status = self._process.wait(1)

    def _signal(self, number: int) -> None:
        assert self._process is not None and not self._has_ended
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def lines_of(self, path: Path) -> list[str]:
        if self._process is None:
            return []
        return path.read_bytes()[: self._size_at_the_cut.get(path)].decode(errors="replace").splitlines()

    def outcome(self) -> Outcome:
        if self._process is None:
            return Outcome(Status.NOT_RUN, StepResult(self.step.obstacle or "the run did not get this far"), records=[])
        records = _parse_records(self.lines_of(self.records_file))
        result = self.step.read(records)
        # The benchmark goes on after a failure, so it may be cut before its exit status can tell.
        result.failures += [note.removeprefix("failed: ") for note in self._messages() if note.startswith("failed: ")]
        if not self._has_ended:
            status = Status.RUNNING
        elif self._cut_because is not None:
            status = Status.CUT_SHORT
            result.gaps.insert(0, f"It was stopped because {self._cut_because}.")
        elif self.exit_status != 0 or result.failures:
            status = Status.FAILED
            result.failures = result.failures or [f"It ended with status {self.exit_status}."]
        else:
            status = Status.INCOMPLETE if result.gaps else Status.PASSED
        return Outcome(status, result, records)

    def notes(self) -> list[str]:
        return [message for message in self._messages() if not message.startswith("failed: ")]

    def _messages(self) -> list[str]:
        """The lines that `fp4-moe` addresses to its user."""
        return [line.removeprefix("fp4-moe: ") for line in self.lines_of(self.log) if line.startswith("fp4-moe: ")]


def _parse_records(lines: Sequence[str]) -> list[Record]:
    """The JSON objects among the lines. It passes over a half-written one, and anything that a library printed."""
    records = []
    for line in lines:
        with contextlib.suppress(json.JSONDecodeError):
            if line.startswith("{"):
                records.append(json.loads(line))
    return records
