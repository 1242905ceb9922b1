"""Fails a test whose code races on emulated GPUs, unless the user's ledger waives that race."""

from collections.abc import Generator, Sequence

import pytest

from harness.emulated import races
from harness.emulated.race import Race, RacesFound, described, merged
from harness.judge.verdict import Finding
from harness.plugin.cases import ledger_of
from harness.results.faults import IN_A_TEST

__tracebackhide__ = True

#: The test's findings, for its stored result.
RACES: pytest.StashKey[list[Finding]] = pytest.StashKey()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    yield from _judged(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    yield from _judged(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    yield from _judged(item)


def _judged(item: pytest.Item) -> Generator[None, None, None]:
    """Our ranks raise their races. Those of this process and its other children are logged."""
    raised: Sequence[Race] = ()
    races.start_afresh()
    with races.collected() as logged:
        try:
            yield
        except RacesFound as error:
            raised = error.races
    if found := merged([*raised, *logged]):
        _conclude(item, [Finding.of_race(race, 0, IN_A_TEST) for race in found])


def _conclude(item: pytest.Item, findings: list[Finding]) -> None:
    from harness.ledger.files import built_in_files, read_ledgers
    from harness.ledger.fitting import fitting_races
    from harness.ledger.signature import to_paste

    item.stash[RACES] = findings
    built_in = read_ledgers(built_in_files())
    waivers = ledger_of(item.config)[len(built_in) :]
    new = [finding for finding in findings if not any(bug.names(finding) for bug in waivers)]
    if not new:
        pytest.xfail("; ".join(fitting_races(waivers, findings)))  # under --runxfail, this returns
    shown = new or findings
    lines = [
        described([finding.race for finding in shown if finding.race]),
        *(f"fits the known bug {line}" for line in fitting_races(built_in, shown)),
        "For a ledger entry that excuses just this:",
        to_paste(shown),
    ]
    pytest.fail("\n".join(lines), pytrace=False)
