"""A pytest plugin that records which tests are due, and each one's outcome. JUnit XML is written only at the end."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

from fp4_moe_plugin.gpu_report.steps import RECORDS_VARIABLE


class Recorder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.has_collection = False

    def _write(self, **record: object) -> None:
        with self.path.open("a") as file:
            print(json.dumps(record), file=file)

    def _write_collection(self, tests: Sequence[str]) -> None:
        if not self.has_collection:  # each of xdist's workers collects the same tests
            self._write(collected=list(tests))
            self.has_collection = True

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._write_collection([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._write_collection(ids)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._write(test=report.nodeid, outcome=report.outcome, reason=_reason(report))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._write(test=report.nodeid, outcome=report.outcome, reason=_reason(report))


def _reason(report: Any) -> str:
    if isinstance(report.longrepr, tuple):  # a skip's file, line and message
        return report.longrepr[2].removeprefix("Skipped: ")
    if crash := getattr(report.longrepr, "reprcrash", None):
        return crash.message.partition("\n")[0]
    return report.longreprtext.rpartition("\n")[2]


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers report through the main process
        config.pluginmanager.register(Recorder(Path(os.environ[RECORDS_VARIABLE])))
