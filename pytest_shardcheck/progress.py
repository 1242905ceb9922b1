"""Says, as a run of dist tests goes on, how far it is and about how long it will still take."""

import statistics
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pytest

from pytest_shardcheck.asking import asks_for_dist, runs_tests

SECONDS_BETWEEN_LINES = 30.0
_CACHE_KEY = "shardcheck/seconds"


@pytest.hookimpl(trylast=True)  # after the cache and the terminal are set up
def pytest_configure(config: pytest.Config) -> None:
    speaks = not hasattr(config, "workerinput") and config.getoption("verbose", -1) >= 0
    if speaks and runs_tests(config) and asks_for_dist(config):
        config.pluginmanager.register(Progress(config), "shardcheck-progress")


def seconds_left(
    tests: Sequence[str], done: Collection[str], elapsed: float, earlier: Mapping[str, float]
) -> float:
    """Tests differ a hundredfold in time, so each weighs what it took in an `earlier` run."""
    usual = statistics.fmean([earlier[test] for test in tests if test in earlier] or [1.0])
    weights = {test: max(earlier.get(test, usual), 1e-3) for test in tests}
    behind = sum(weights[test] for test in done)
    return elapsed * (sum(weights.values()) - behind) / behind


def in_words(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes >= 60:
        return f"about {minutes // 60} h {minutes % 60} min"
    return f"about {minutes} min" if seconds >= 60 else "under a minute"


class Progress:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._cache = config, getattr(config, "cache", None)
        self._earlier: dict[str, float] = self._cache.get(_CACHE_KEY, {}) if self._cache else {}
        self._tests: Sequence[str] = ()
        self._seconds: dict[str, float] = {}
        self._done: set[str] = set()
        self._failed: set[str] = set()
        self._started = self._last_line = time.monotonic()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._begin([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any, ids: Sequence[str]) -> None:
        if not self._tests:  # a worker that replaces a crashed one collects again
            self._begin(ids)

    def _begin(self, tests: Sequence[str]) -> None:
        self._tests = tests
        self._started = self._last_line = time.monotonic()

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._seconds[report.nodeid] = self._seconds.get(report.nodeid, 0.0) + report.duration
        if report.failed:
            self._failed.add(report.nodeid)
        if report.when == "teardown":
            self._done.add(report.nodeid)
            if time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
                self._say()

    def _say(self) -> None:
        self._last_line, done = time.monotonic(), self._done.intersection(self._tests)
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal and 0 < len(done) < len(self._tests):
            left = seconds_left(self._tests, done, self._last_line - self._started, self._earlier)
            counts = f"{len(done):,} of {len(self._tests):,} done, {len(self._failed)} failed"
            terminal.write(f"\n{counts}, {in_words(left)} left\n", flush=True)

    def pytest_sessionfinish(self) -> None:
        if self._cache and self._done:
            own = {test: round(self._seconds[test], 3) for test in self._done}
            self._cache.set(_CACHE_KEY, self._earlier | own)
