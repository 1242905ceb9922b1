"""Says which known bugs a divergence looks like. That excuses nothing."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from harness.case import Case
from harness.judge.verdict import Finding, Verdict
from harness.ledger.asking import as_in_the_matrix
from harness.ledger.bugs import Bug, concerning, facts_of
from harness.ledger.releases import Seen


def fitting(bugs: Iterable[Bug], case: Case, backend: str, verdict: Verdict) -> tuple[str, ...]:
    """A line for each whose conditions the case meets, and whose signature a finding fits."""
    facts, lines = facts_of(case, backend), []
    for bug in _near(bugs, case, backend):
        fits = any(
            finding.marks and all(bug.explains(finding, mark, facts) for mark in finding.marks)
            for finding in verdict.findings
        )
        if fits and (line := named(bug, bug.release_in(case))):
            lines.append(line)
    return tuple(lines)


def fitting_races(bugs: Iterable[Bug], findings: Sequence[Finding]) -> list[str]:
    """Two places identify a race, even where nothing is known of the settings."""
    raced = [finding for finding in findings if finding.race]
    return [f"{bug.id}: {bug.title}" for bug in bugs if any(map(bug.names, raced))]


def fitting_crash(bugs: Iterable[Bug], case: Case, backend: str, error: BaseException) -> list[str]:
    own = (bug for bug in _near(bugs, case, backend) if bug.explains_crash(error))
    return list(filter(None, (named(bug, bug.release_in(case)) for bug in own)))


def _near(bugs: Iterable[Bug], case: Case, backend: str) -> list[Bug]:
    bugs, nearest = list(bugs), replace(case, **as_in_the_matrix(vars(case)))
    met = (*concerning(bugs, case, backend), *concerning(bugs, nearest, backend))
    return list({bug.id: bug for bug in met}.values())


def named(bug: Bug, release: str) -> str | None:
    """None if it was measured to be absent there."""
    seen = bug.on(release)
    doubt = f", which was not measured on {bug.its_library} {release}" * (seen is Seen.UNKNOWN)
    return None if seen is Seen.NO_BUG else f"{bug.id}{doubt}: {bug.title}"
