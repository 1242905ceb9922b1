"""Fails a test whose code races on emulated GPUs, unless the user's ledger waives that race."""

from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING

import pytest

from harness.emulated import races
from harness.emulated.race import Race, RacesFound, described, merged
from harness.judge.verdict import Finding
from harness.plugin.cases import ledger_of
from harness.results.faults import IN_A_TEST

if TYPE_CHECKING:
    from harness.ledger.bugs import Bug

__tracebackhide__ = True

#: The test's findings, for its stored result.
RACES: pytest.StashKey[list[Finding]] = pytest.StashKey()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    item.stash[RACES] = found = yield from _races_of_phase(item, goes_on=True)
    if not all(_is_waived(item, finding) for finding in found):  # else the test has yet to run
        _conclude(item, found)


@pytest.hookimpl(wrapper=True, trylast=True)  # inside the capture of its output
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    if found := item.stash.get(RACES, []) + (yield from _races_of_phase(item)):
        _conclude(item, found)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    if found := (yield from _races_of_phase(item)):
        _conclude(item, found)


def _races_of_phase(
    item: pytest.Item, goes_on: bool = False
) -> Generator[None, None, list[Finding]]:
    """Our ranks raise their races. Those of this process and its other children are logged."""
    raised: Sequence[Race] = ()
    races.start_afresh()
    races.waivers[:] = [lambda race: _is_waived(item, _finding(race))]
    try:
        with races.collected() as logged:
            try:
                yield
            except RacesFound as error:
                raised = error.races
            if not goes_on:
                races.finish_gpu_work()
    finally:
        races.waivers.clear()
    return [*map(_finding, merged([*raised, *logged]))]


def _finding(race: Race) -> Finding:
    return Finding.of_race(race, 0, IN_A_TEST)


def _ledgers(item: pytest.Item) -> tuple[Sequence["Bug"], Sequence["Bug"]]:
    """The built-in entries, and the user's."""
    from harness.ledger.files import built_in_files, read_ledgers

    built_in = read_ledgers(built_in_files())
    return built_in, ledger_of(item.config)[len(built_in) :]


def _is_waived(item: pytest.Item, finding: Finding) -> bool:
    return any(bug.names(finding) for bug in _ledgers(item)[1])


def _conclude(item: pytest.Item, findings: list[Finding]) -> None:
    from harness.ledger.fitting import fitting_races
    from harness.ledger.signature import to_paste

    item.stash[RACES] = findings
    built_in, waivers = _ledgers(item)
    new = [finding for finding in findings if not _is_waived(item, finding)]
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
