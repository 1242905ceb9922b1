"""Runs a check, and tells whether it fails as another did."""

import re
from typing import NamedTuple

from torch.multiprocessing import ProcessRaisedException

from harness.case import Case
from harness.judge.verdict import Verdict
from harness.ranks import RankDied, RanksTimedOut
from harness.run.runner import run_case


class CaseOutcome(NamedTuple):
    verdict: Verdict | None
    crash: str = ""  # the error, without the figures that change with a case's size

    @property
    def fails(self) -> bool:
        return bool(self.crash or (self.verdict and self.verdict.findings))

    @property
    def is_a_race(self) -> bool:
        return bool(self.verdict and self.verdict.findings and self.verdict.findings[0].race)

    @property
    def step(self) -> int:
        return self.verdict.findings[0].step if self.verdict else 0

    def __str__(self) -> str:
        return self.verdict.findings[0].label if self.verdict else f"a crash: {self.crash}"

    def others_than(self, first: "CaseOutcome") -> str:
        """A wrong gradient shows in a script's weights, whatever else was followed."""
        own = self.verdict and self.verdict.first_in_a_pass
        is_another = own and first.verdict and first.verdict.findings[0].quantity != own.quantity
        return own.headline if own and is_another else ""

    def shows(self, first: "CaseOutcome") -> bool:
        if first.verdict is None or self.verdict is None:
            return self.crash == first.crash != ""
        sought = first.verdict.findings[0]
        if sought.race:
            return any(found.label == sought.label for found in self.verdict.findings)
        situations = [sought.situation.replace("after evaluating", "training")]
        own = (found for found in self.verdict.findings if found.quantity == sought.quantity)
        return any(found.is_in(situations) for found in own)


def outcome_of(case: Case) -> CaseOutcome:
    try:
        return CaseOutcome(run_case(case, announces=False).verdict)
    except RanksTimedOut:
        return CaseOutcome(None, "the ranks hang")
    except (ProcessRaisedException, RankDied) as error:
        first_line = str(error).strip().partition("\n")[0]
        return CaseOutcome(None, re.sub(r"\d+", "N", re.sub(r"^ranks? [\d, ]+", "", first_line)))
