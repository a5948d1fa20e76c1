"""The command line, and the order of a run."""

import argparse
import math
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from fp4_moe_plugin.gpu_report import plan
from fp4_moe_plugin.gpu_report.document import Report
from fp4_moe_plugin.gpu_report.environment import step_environment
from fp4_moe_plugin.gpu_report.host import Host
from fp4_moe_plugin.gpu_report.steps import GRACE_SECONDS, Run, Stage, Status

_DEFAULT_MINUTES = 8.5
_LEAST_MINUTES = 3
_POLL_SECONDS = 0.1
_SAVE_SECONDS = 2


class Supervisor:
    """Runs stages against one clock, and keeps the report on disk up to date."""

    def __init__(self, report: Report, seconds: float, grace_seconds: float = GRACE_SECONDS) -> None:
        self.report = report
        self.seconds = seconds
        self.grace_seconds = grace_seconds
        self.began = time.monotonic()
        self.stop = threading.Event()

    def run(self, stages: Sequence[Stage], environment: Mapping[str, str]) -> None:
        # All are added first, so that the report also lists the steps that are never reached.
        runs_by_stage = [[self.report.add(step) for step in stage.steps] for stage in stages]
        for stage, runs in zip(stages, runs_by_stage, strict=True):
            if not self.stop.is_set():
                deadline = self.began + stage.ends_by * self.seconds
                self._run_together(runs, deadline, environment)

    def _run_together(self, runs: Sequence[Run], deadline: float, environment: Mapping[str, str]) -> None:
        try:
            for run in runs:
                print(f"{run.step.title} ...", flush=True)
                run.start(environment)
            checks = [run for run in runs if run.step.is_check]
            next_save = 0.0
            while _still_running(checks):
                if self.stop.is_set() or time.monotonic() > deadline - self.grace_seconds:
                    break
                if time.monotonic() > next_save:
                    self.report.save()
                    next_save = time.monotonic() + _SAVE_SECONDS
                time.sleep(_POLL_SECONDS)
        finally:
            self._end(runs)
        self.report.save()
        for run in checks:
            print(f"{run.step.title}: {run.outcome().status.value}", flush=True)

    def _end(self, runs: Sequence[Run]) -> None:
        """Interrupt what still runs, so that it can clean up, and then kill it."""
        reason = "the run was interrupted" if self.stop.is_set() else "its time ran out"
        running = _still_running(runs)
        for run in running:
            run.interrupt(reason)
        end_of_grace = time.monotonic() + self.grace_seconds
        for run in running:
            while run.poll() and time.monotonic() < end_of_grace:
                time.sleep(_POLL_SECONDS)
            run.kill()


def _still_running(runs: Sequence[Run]) -> list[Run]:
    """It polls every one, so that each that has ended is cleaned up."""
    return [run for run in runs if run.poll()]


def write_report(report: Report, minutes: float, scratch: Path) -> None:
    supervisor = Supervisor(report, 60 * minutes)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: supervisor.stop.set())
    supervisor.run([plan.FIRST_STAGE], step_environment(scratch, rehearsal=False))
    probe = report.runs[0].outcome()
    if probe.status is Status.PASSED:
        host = Host(**probe.records[0])
        report.host = host
        if host.gpu is None:
            print("No GPU is in use, so this is a rehearsal on the CPU.", flush=True)
        stages = plan.later_stages(host, report.logs, scratch)
        supervisor.run(stages, step_environment(scratch, rehearsal=host.gpu is None))
    report.finished = True
    report.save()


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="scripts/gpu_report.sh",
        description="Run the GPU tests, the benchmark, and the server with and without the plugin. Needs no network.",
        epilog="Exit status: 0 if every check passed on a GPU, 1 if one failed, 3 if none failed but some did not run.",
    )
    parser.add_argument("out", nargs="?", type=Path, default=Path("gpu-report"), help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=_DEFAULT_MINUTES, help="the time limit; default: %(default)s")
    arguments = parser.parse_args()
    if not _LEAST_MINUTES <= arguments.minutes < math.inf:
        parser.exit(
            2, f"gpu_report: no step can end in {arguments.minutes:g} minutes. Give {_LEAST_MINUTES} or more.\n"
        )
    try:
        report = Report(arguments.out.absolute())
    except OSError as error:
        parser.exit(2, f"gpu_report: cannot write to {arguments.out}: {error.strerror}. Name another folder.\n")
    with tempfile.TemporaryDirectory(prefix="fp4-moe-report-", ignore_cleanup_errors=True) as scratch:
        write_report(report, arguments.minutes, Path(scratch))
    print("", *report.summary_lines(), "", f"The whole report is {report.folder / 'report.md'}.", sep="\n")
    sys.exit(report.verdict().exit_status)
