"""Says which known bugs a divergence looks like, for `check` and `compare`. That excuses nothing.

A bug fits if the run can meet its conditions, and if it explains every wrong step of some finding.
All settings of a case are known. Of a user's script only a few are, so there a bug must look
distinctive enough to be named on its numbers alone, and its line says what else it needs.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from harness.case import Case
from harness.engines.rules import Facts
from harness.engines.trainers import TRAINERS
from harness.judge.verdict import Finding, Verdict
from harness.ledger import asking
from harness.ledger.bugs import Bug, concerning, facts_of
from harness.ledger.releases import Seen


def fitting(bugs: Iterable[Bug], case: Case, backend: str, verdict: Verdict) -> tuple[str, ...]:
    """Returns a line for each bug that fits a case."""
    facts = facts_of(case, backend)
    lines = [
        _line(bug, bug.release_in(case))
        for bug in _near(bugs, case, backend)
        if any(_explains_every_step(bug, finding, facts) for finding in verdict.findings)
    ]
    return tuple(filter(None, lines))


def fitting_script(
    bugs: Sequence[Bug],
    verdict: Verdict,
    *,
    facts: Facts,
    engine_settings: Sequence[Facts],
    trainer: str,
    versions: Mapping[str, str],
) -> tuple[str, ...]:
    """Returns a line for each bug that fits a user's script.

    `facts` hold for the whole run, and `engine_settings` has those of each layout that ran.
    """
    if not trainer and "accelerate" in versions:
        trainer = "accelerate"
    lines: dict[str, str | None] = {}
    for engine, settings in _engines_of_a_script(engine_settings, trainer):
        known = {**facts, **settings}
        for bug in bugs:
            if engine not in bug.engines or bug.its_library not in versions:
                continue
            exposure = asking.exposure_to(bug, known)
            if exposure and _stands_out(exposure, engine, verdict.findings):
                needs = asking.in_words(exposure.needs, bug.situations)
                lines[bug.id] = _line(bug, versions[bug.its_library], needs)
    return (*filter(None, lines.values()), *fitting_races(bugs, verdict.findings))


def fitting_races(bugs: Iterable[Bug], findings: Sequence[Finding]) -> list[str]:
    """Two places identify a race, even where nothing is known of the settings."""
    raced = [finding for finding in findings if finding.race]
    return [f"{bug.id}: {bug.title}" for bug in bugs if any(map(bug.names, raced))]


def fitting_crash(bugs: Iterable[Bug], case: Case, backend: str, error: BaseException) -> list[str]:
    crashing = [bug for bug in _near(bugs, case, backend) if bug.explains_crash(error)]
    return list(filter(None, (_line(bug, bug.release_in(case)) for bug in crashing)))


def _explains_every_step(bug: Bug, finding: Finding, facts: Facts) -> bool:
    return bool(finding.marks) and all(bug.explains(finding, mark, facts) for mark in finding.marks)


def _near(bugs: Iterable[Bug], case: Case, backend: str) -> list[Bug]:
    """The bugs whose conditions are met by the case, or by the nearest one in the matrix."""
    bugs, nearest = list(bugs), replace(case, **asking.as_in_the_matrix(vars(case)))
    met = concerning(bugs, case, backend) + concerning(bugs, nearest, backend)
    return list({bug.id: bug for bug in met}.values())


def _engines_of_a_script(
    engine_settings: Sequence[Facts], trainer: str
) -> Iterator[tuple[str, Facts]]:
    """In the ledger a trainer is an engine too, and the layout under it is its `strategy`."""
    for settings in engine_settings or [{}]:
        engine = settings.get("engine", "")
        yield engine, settings
        if engine == "deepspeed":
            yield trainer, {"strategy": f"deepspeed{settings['stage']}"}
        elif settings.get("parallelism") == "tp":  # which no trainer's entry covers
            yield trainer, {"strategy": ""}
        else:
            yield trainer, {"strategy": engine}


def _stands_out(exposure: asking.Exposure, engine: str, findings: Sequence[Finding]) -> bool:
    """Whether a script shows the bug clearly enough, though its conditions may not all be met."""
    bug = exposure.bug
    quantities = {finding.quantity for finding in findings if bug.names(finding)}
    is_likely = exposure.needs == ({},) or engine in TRAINERS or len(quantities) > 1
    # An exact factor tells a bug apart. A range of sizes does only where the bug is likely anyway.
    # A signature's steps and conditions are those of our own cases, so they are dropped.
    signatures = [
        replace(signature, steps=(), when=({},), unless=())
        for signature in bug.signatures
        if (is_likely if signature.size else signature.factor)
    ]
    for finding in findings:
        usable = tuple(s for s in signatures if s.speaks_of(finding) and s.allows_cause(finding))
        if usable and _explains_every_step(replace(bug, signatures=usable), finding, facts={}):
            return True
    return False


def _line(bug: Bug, release: str, needs: str = "") -> str | None:
    """Returns None if the bug was measured to be absent from that release."""
    seen = bug.on(release)
    if seen is Seen.NO_BUG:
        return None
    name = bug.id
    if seen is Seen.UNKNOWN:
        name += f", which was not measured on {bug.its_library} {release}"
    return f"{name}: {bug.title} (it needs {needs})" if needs else f"{name}: {bug.title}"
