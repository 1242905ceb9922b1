"""The end-of-run section on dist tests, and the statuses of a run that checked too little.

Everything travels on the reports, so that xdist's controller sees what a single process would.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_shardcheck.asking import asks_for_dist, runs_tests
from pytest_shardcheck.loading import is_loaded, other_harness
from pytest_shardcheck.marker import MARKER, is_dist
from pytest_shardcheck.tally import DESELECTED, Tally, skip_reason

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

_PROPERTY_PREFIX = "shardcheck."
_ONCE_A_TEST = ("backend", "shared_gpus")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Summary(config), "shardcheck-summary")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    noted = []
    if is_loaded(item.config):
        from harness import notes

        noted = notes.take()
    if is_dist(item):
        facts = [note for note in noted if note[0] not in (*_ONCE_A_TEST, "assertion")]
        facts += {note for note in noted if note[0] in _ONCE_A_TEST}
        if report.when == "call" and MARKER in item.stash:
            facts += [("preload", module) for module in item.stash[MARKER].preload]
        vars(report)["dist_facts"] = facts
    return report


class Summary:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._tally = Tally()
        self._ran_nothing = False

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped and self._may_hold_dist_tests(report):
            self._tally.skipped_modules[report.nodeid] = skip_reason(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        tally = self._tally
        # xdist makes up the report of a crashed worker, with the keywords only.
        crashed = report.when not in ("setup", "call", "teardown") and report.failed
        if not hasattr(report, "dist_facts") and not (crashed and report.nodeid in tally.outcomes):
            return
        for kind, text in getattr(report, "dist_facts", ()):
            tally.facts[kind][text] += 1
        if report.when == "teardown":  # every phase repeats the properties, and the last has all
            for name, value in report.user_properties:
                if name.startswith(_PROPERTY_PREFIX):
                    tally.facts[name.removeprefix(_PROPERTY_PREFIX)][str(value)] += 1
        outcome = _outcome(report)
        tally.ran_any |= report.when == "call" and outcome != "skipped"
        if outcome == "skipped":
            tally.skip_reasons[report.nodeid] = skip_reason(report)
        if tally.outcomes.get(report.nodeid) != "failed" and outcome:
            tally.outcomes[report.nodeid] = outcome

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        # Every worker deselects the same tests.
        self._tally.deselected |= getattr(node, "workeroutput", {}).get("dist_deselected", {})

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._tally.deselected |= self._config.stash.get(DESELECTED, {})
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput["dist_deselected"] = self._tally.deselected
        elif session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            asked = runs_tests(self._config) and asks_for_dist(self._config)
            self._ran_nothing = bool(asked) and not self._tally.ran_any and not other_harness()
            if self._unmet_requirements():
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
            elif self._ran_nothing:
                session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        if (self._tally.is_empty and not self._ran_nothing) or other_harness():
            return
        terminalreporter.section("shardcheck")
        for line in self._tally.lines(verbose=self._config.getoption("verbose") > 0):
            terminalreporter.line(line)
        if self._ran_nothing:
            why = self._tally.why_none_ran(self._config.getoption("keyword"))
            terminalreporter.line(f"no dist test ran: {why}", red=True, bold=True)
        for line in self._unmet_requirements():
            terminalreporter.line(f"--dist-require: {line}", red=True, bold=True)

    def _unmet_requirements(self) -> list[str]:
        option = self._config.getoption
        shared = self._tally.facts["shared_gpus"] and not option("dist_share_gpus")
        unmet = {
            "these skips fail the run": self._tally.has_skips(option("dist_accept_skip")),
            "ranks that share a GPU fail the run, without --dist-share-gpus": shared,
        }
        return [line for line, holds in unmet.items() if holds and option("dist_require")]

    def _may_hold_dist_tests(self, report: pytest.CollectReport) -> bool:
        """A skipped module was never imported in full, so its markers cannot be asked."""
        if (asked := asks_for_dist(self._config)) is not None:
            return asked
        try:
            return b"mark.dist" in (self._config.rootpath / report.fspath).read_bytes()
        except OSError:  # a folder, skipped by its conftest.py
            return bool(self._config.getoption("dist_require"))


def _outcome(report: pytest.TestReport) -> str | None:
    if hasattr(report, "wasxfail") and not report.failed:
        return "xfailed" if report.skipped else "xpassed"
    if report.passed and report.when != "call":
        return "started" if report.when == "setup" else None
    return report.outcome
