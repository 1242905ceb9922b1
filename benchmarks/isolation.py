"""A pytest plugin that shows whether a case's verdict depends on what ran before it.

Store the verdicts of one run, and hold a shuffled run, or a sample on fresh ranks, to them:

    make dist TIER=full ARGS="-p benchmarks.isolation --store=verdicts.json"
    make dist TIER=full ARGS="-p benchmarks.isolation --like=verdicts.json --shuffle=1"
    make dist TIER=full ARGS="-p benchmarks.isolation --like=verdicts.json --sample=30 --dist-fresh"
"""

import itertools
import json
import random
from pathlib import Path

import pytest

FORMAT = 1


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--store", type=Path, metavar="FILE", help="write the verdicts")
    parser.addoption("--like", type=Path, metavar="FILE", help="fail unless the verdicts are these")
    parser.addoption("--shuffle", type=int, metavar="SEED", help="run in a random order")
    parser.addoption("--sample", type=int, metavar="N", help="run a seeded sample of the cases")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers report to the one that has it
        config.pluginmanager.register(Verdicts(config))


def _ranks_of(item: pytest.Item) -> str:
    case = getattr(getattr(item, "callspec", None), "params", {}).get("case")
    return item.path.name if case is None else f"{case.engine} {case.world_size}"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if count := config.getoption("sample"):
        items[:] = random.Random(0).sample(
            [item for item in items if item.path.name == "test_matrix.py"], count
        )
    if (seed := config.getoption("shuffle")) is not None:
        draw = random.Random(seed)
        draw.shuffle(items)
        # Dealt out one by one, nearly every case would get new ranks, and nothing could leak.
        by_ranks = itertools.groupby(sorted(items, key=_ranks_of), _ranks_of)
        stretches = [list(group) for _, group in by_ranks]
        draw.shuffle(stretches)
        items[:] = itertools.chain.from_iterable(stretches)


class Verdicts:
    def __init__(self, config: pytest.Config) -> None:
        self._store, like = config.getoption("store"), config.getoption("like")
        self._expected = json.loads(like.read_text())["verdicts"] if like else None
        self._seen: dict[str, list[str]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call":
            text = "".join(content for title, content in report.sections if "verdict" in title)
            # Which stand-ins are on does depend on what ran before. The figures must not.
            lines = [line for line in text.splitlines() if "ran with:" not in line]
            self._seen[report.nodeid] = [report.outcome, *lines]

    def _different(self) -> list[str]:
        if self._expected is None:
            return []
        return [test for test, verdict in self._seen.items() if verdict != self._expected.get(test)]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._store:
            self._store.write_text(json.dumps({"format": FORMAT, "verdicts": self._seen}, indent=1))
        if self._different():
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._expected is not None:
            different = self._different()
            terminalreporter.section(f"{len(different)} of {len(self._seen)} verdicts differ")
            for test in different:
                terminalreporter.line(test)
