"""Known engine bugs: which cases each one must show in, and as what kind of failure."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from harness.case import Case
from harness.emulated import races
from harness.engines.catalog import declarations_of
from harness.engines.rules import Condition, Facts, any_holds
from harness.engines.trainers import TRAINERS
from harness.engines.versions import library_version
from harness.judge.marks import Mark
from harness.judge.verdict import CannotJudge, Finding, Verdict
from harness.ledger.releases import Seen, measured
from harness.ledger.signature import Signature

# A condition asks only whether these are on.
SWITCHED_AXES = ("clip", "resume_world_size")


@dataclass(frozen=True, kw_only=True)
class Bug:
    id: str
    engines: tuple[str, ...]  # none for a race that is waived wherever it shows
    library: str | None  # that `versions` speaks of, if not the engine's own
    versions: SpecifierSet
    title: str
    cause: str
    reproducer: str | None
    link: str | None
    when: tuple[Condition, ...]
    unless: tuple[Condition, ...]
    sometimes: tuple[Condition, ...]  # where a race, or the data, decides whether it shows
    quantities: tuple[str, ...]
    situations: tuple[str, ...]
    signatures: tuple[Signature, ...]
    doubts: tuple[str, ...]  # words of those that it brings with it
    crash: re.Pattern[str] | None
    timeout: float | None = None  # for a hang: the seconds after which its case counts as hung
    other_releases: bool = False  # not in the pinned ones, so the arrays take no notice of it

    def concerns(self, case: Case, backend: str) -> bool:
        """Whether the case meets the bug's conditions, whichever release is installed."""
        return bool(concerning([self], case, backend))

    @property
    def is_a_race(self) -> bool:
        """And nothing else, so that it shows only where races are looked for."""
        return self.quantities == ("race",)

    def must_show(self, case: Case, backend: str) -> bool:
        if self.is_a_race and not (self.engines and backend == "emulated" and races.are_sought()):
            return False
        return self.concerns(case, backend) and not any_holds(
            self.sometimes, facts_of(case, backend)
        )

    @property
    def its_library(self) -> str:
        return self.library or (declarations_of(self.engines[0]).library if self.engines else "")

    def on(self, release: str) -> Seen:
        """By the entry's own `versions`, or else by where its reproducer was run."""
        try:
            version = Version(release)
        except InvalidVersion:
            return Seen.UNKNOWN if self.versions else Seen.BUG
        return Seen.BUG if self.is_entered_for(release) else measured(self.id).on(version)

    def is_entered_for(self, release: str) -> bool:
        """Then its conditions are known exactly. On other releases they may be narrower."""
        try:
            return not self.versions or self.versions.contains(Version(release), prereleases=True)
        except InvalidVersion:
            return False

    def release_in(self, case: Case) -> str:
        return library_version(self.library or declarations_of(case.engine).library)

    def applies(self, case: Case, backend: str) -> bool:
        return self.concerns(case, backend) and self.on(self.release_in(case)) is Seen.BUG

    def names(self, finding: Finding) -> bool:
        places = [each.places for each in self.signatures if each.places]
        if finding.race and not finding.race.is_between(*places):
            return False
        return finding.quantity in self.quantities and finding.is_in(self.situations)

    def explains(self, finding: Finding, mark: Mark, facts: Facts) -> bool:
        own = [signature for signature in self.signatures if signature.speaks_of(finding)]
        fitting = (s for s in own if _is_meant(s, facts) and s.fits(finding, mark))
        return self.names(finding) and (not own or any(fitting))

    def explains_crash(self, error: BaseException) -> bool:
        return self.crash is not None and self.crash.search(str(error)) is not None


def concerning(bugs: Iterable[Bug], case: Case, backend: str) -> list[Bug]:
    own = [bug for bug in bugs if case.engine in bug.engines or not bug.engines]
    try:
        facts = facts_of(case, backend) if own else {}
    except CannotJudge:  # a model that does not train alone meets no engine
        return []
    return [bug for bug in own if any_holds(bug.when, facts) and not any_holds(bug.unless, facts)]


def facts_of(case: Case, backend: str) -> Facts:
    from harness.workload.probing import traits_of  # `shardcheck bugs` must not wait for torch

    engine = declarations_of(case.engine)
    if case.engine in TRAINERS:  # whose model is their script's own
        facts = {**engine.options_of(case), **vars(case)}
    else:
        facts = engine.facts(case, traits_of(*case.model_key))
    return facts | {"backend": backend, "device": "cpu" if backend == "gloo" else "cuda"}


def _is_meant(signature: Signature, facts: Facts) -> bool:
    return any_holds(signature.when, facts) and not any_holds(signature.unless, facts)


class Explanation(NamedTuple):
    """A verdict beside the bugs that apply to its case."""

    shown: tuple[Bug, ...]
    absent: tuple[Bug, ...]
    unexplained: tuple[Finding, ...]  # each with only the steps that no bug explains
    doubts: tuple[str, ...]  # that no bug which showed brings with it


def explain(
    verdict: Verdict, bugs: Sequence[Bug], certain: Sequence[Bug], facts: Facts
) -> Explanation:
    """`certain` are those of the bugs that must show, and `facts` are the case's."""
    shown = tuple(bug for bug in bugs if any(map(bug.names, verdict.findings)))
    # A run that one bug cut short gave the others no chance to show.
    absent = () if verdict.doubts else tuple(bug for bug in certain if bug not in shown)
    unexplained = []
    for finding in verdict.findings:
        marks = [
            m for m in finding.marks if not any(bug.explains(finding, m, facts) for bug in shown)
        ]
        if marks or not any(bug.names(finding) for bug in shown):
            unexplained.append(dataclasses.replace(finding, marks=tuple(marks)))
    brought = [words for bug in shown for words in bug.doubts]
    doubts = (doubt for doubt in verdict.doubts if not any(words in doubt for words in brought))
    return Explanation(shown, absent, tuple(unexplained), tuple(doubts))
