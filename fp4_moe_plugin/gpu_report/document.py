"""The report: its verdict, `report.md` for people and `report.json` for programs."""

import json
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

from fp4_moe_plugin.gpu_report.host import Host
from fp4_moe_plugin.gpu_report.steps import Outcome, Run, Status, Step

REHEARSAL = "REHEARSAL ON A CPU. No GPU was used, and nothing here says anything about one."
_LOG_LINES = 15
_LINE_LENGTH = 300


@dataclass(frozen=True)
class Verdict:
    name: str
    exit_status: int
    sentence: str


PASSED = Verdict("passed", exit_status=0, sentence="Every check ran on the GPU and passed.")
FAILED = Verdict("failed", exit_status=1, sentence="At least one check failed.")
INCOMPLETE = Verdict(
    "incomplete",
    exit_status=3,
    sentence="Nothing failed, but some checks did not run to their end. That is not a pass.",
)
UNFINISHED = Verdict("unfinished", exit_status=3, sentence="The run is still going, or was killed.")


class Report:
    """A run's steps and their outcomes. It is saved when it is made, so that no older verdict is left in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.logs = folder / "logs"
        self.runs: list[Run] = []
        self.host: Host | None = None
        self.finished = False
        self._date = datetime.now(UTC).isoformat(timespec="seconds")
        self._began = time.monotonic()
        self.logs.mkdir(parents=True, exist_ok=True)
        self.save()

    def add(self, step: Step) -> Run:
        run = Run(step, self.logs)
        if step.is_check:
            self.runs.append(run)
        return run

    @property
    def is_rehearsal(self) -> bool:
        return self.host is not None and self.host.gpu is None

    def verdict(self) -> Verdict:
        outcomes = [run.outcome() for run in self.runs]
        if any(outcome.result.failures for outcome in outcomes):  # also in a step that was then cut short
            return FAILED
        if not self.finished:
            return UNFINISHED
        on_a_gpu = self.host is not None and self.host.gpu is not None
        return PASSED if on_a_gpu and all(outcome.status is Status.PASSED for outcome in outcomes) else INCOMPLETE

    def summary_lines(self) -> Iterator[str]:
        if self.is_rehearsal:
            yield from (f"**{REHEARSAL}**", "")
        verdict = self.verdict()
        yield from (f"**{verdict.name.upper()}.** {verdict.sentence}", "")
        yield from ("| Step | Status | Seconds | Result |", "|---|---|--:|---|")
        outcomes = [run.outcome() for run in self.runs]
        for run, outcome in zip(self.runs, outcomes, strict=True):
            yield f"| {run.step.title} | {outcome.status.value} | {run.seconds:.0f} | {outcome.result.summary} |"
        if any(outcome.status is Status.CUT_SHORT for outcome in outcomes):
            yield from ("", "Compiled kernels are cached, so a second run gets further. `--minutes` allows more time.")

    def save(self) -> None:
        lines = [f"# fp4-moe {'rehearsal' if self.is_rehearsal else 'GPU report'}, {self._date}", ""]
        lines += self.summary_lines()
        steps = []
        for run in self.runs:
            outcome = run.outcome()
            lines += _section(run, outcome, self.is_rehearsal)
            steps.append(_entry(run, outcome))
        content = {
            "verdict": self.verdict().name,
            "rehearsal": self.is_rehearsal,
            "finished": self.finished,
            "date": self._date,
            "seconds": round(time.monotonic() - self._began, 1),
            "machine": None if self.host is None else asdict(self.host),
            "steps": steps,
        }
        _replace(self.folder / "report.json", json.dumps(content, indent=1))
        _replace(self.folder / "report.md", "\n".join(lines))


def _section(run: Run, outcome: Outcome, is_rehearsal: bool) -> Iterator[str]:
    if outcome.status is Status.NOT_RUN:
        return
    result = outcome.result
    yield from ("", f"## {run.step.title}: {outcome.status.value}{' (CPU rehearsal)' if is_rehearsal else ''}", "")
    yield f"{run.step.description} Its log is `logs/{run.log.name}`.".strip()
    items = [f"- **Failed:** {failure[:_LINE_LENGTH]}" for failure in result.failures]
    items += [f"- **Not checked:** {gap}" for gap in result.gaps]
    items += [f"- {note[:_LINE_LENGTH]}" for note in run.notes()]
    if items:
        yield from ("", *items)
    if result.table:
        yield from ("", "```text", "\n".join(result.table).rstrip(), "```")
    ending = [line[:_LINE_LENGTH] for line in run.lines_of(run.log)[-_LOG_LINES:]]
    if outcome.status is Status.FAILED and ending:
        yield from ("", "The log ends:", "", "```text", *ending, "```")


def _entry(run: Run, outcome: Outcome) -> dict[str, object]:
    return {
        "name": run.step.name,
        "status": outcome.status.value,
        "summary": outcome.result.summary,
        "failures": outcome.result.failures,
        "gaps": outcome.result.gaps,
        "notes": run.notes(),
        "seconds": round(run.seconds, 1),
        "exit_status": run.exit_status,
        "command": list(run.step.command),
        "records": outcome.records,
    }


def _replace(path: Path, text: str) -> None:
    """Replaces the file in one step, so that a run that is killed leaves a whole one."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text + "\n", encoding="utf-8", errors="replace")
    partial.replace(path)
