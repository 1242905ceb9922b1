"""A pytest plugin for `other_suites`: adds a line of JSON to a file for each test and each report.

It is copied beside the suite, so it imports nothing of ours. Under torchrun every rank writes.
"""

import json
import os

import pytest

VARIABLE = "OTHER_SUITES_LOG"


def _append(**fields: object) -> None:
    with open(os.environ[VARIABLE], "a", encoding="utf-8") as log:
        log.write(json.dumps(fields) + "\n")


def pytest_collection_finish(session: pytest.Session) -> None:
    for item in session.items:
        _append(test=item.nodeid, argument=f"{item.path}::{item.nodeid.partition('::')[2]}")


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        _append(test=report.nodeid, outcome=report.outcome, reason=_reason(report))


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        is_xfail = report.skipped and hasattr(report, "wasxfail")
        outcome = "xfailed" if is_xfail else report.outcome
        _append(
            test=report.nodeid, outcome=outcome, reason=_reason(report), seconds=report.duration
        )


def _reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash:
        return str(crash.message).partition("\n")[0]
    return report.longreprtext.strip().rpartition("\n")[2]
