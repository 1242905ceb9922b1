"""What the judge concludes, and how it reads."""

import enum
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.causes import Cause
from harness.emulated.race import Race
from harness.judge.marks import Mark

NAMES_SHOWN = 4


class Divergence(AssertionError):
    """The engine computed the wrong thing. Crashes and hangs are other types."""


class CannotJudge(RuntimeError):
    """The run shows neither that the engine agrees nor that it diverges."""


class Outcome(enum.Enum):
    AGREES = "agrees"
    DIVERGES = "diverges"
    CANNOT_JUDGE = "cannot judge"


def shortlist(names: tuple[str, ...]) -> str:
    more = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def error_against_bound(error: float, bound: float) -> str:
    times = error / bound if bound else math.inf
    return f"{error:.3g} against a bound of {bound:.3g} ({times:.3g} times)"


def fault_lines(tensors: tuple[str, ...], error: str, cause: Cause | None) -> list[str]:
    """What is printed of a fault, by a verdict and by `assert_agrees`. Any part may be empty."""
    lines = []
    if any(tensors):
        lines.append(f"tensors: {shortlist(tensors)}")
    if error:
        lines.append(f"error: {error}")
    if cause:
        lines.append(f"likely cause: {cause}")
    return lines


class Measure(NamedTuple):
    """One tensor at one step, on the rank where it came nearest to its bound."""

    quantity: str
    tensor: str
    step: int
    error: float
    bound: float


@dataclass(frozen=True)
class Finding:
    """The first step at which one quantity was wrong in one situation."""

    step: int
    situation: str
    quantity: str
    tensors: tuple[str, ...]  # the worst first
    ranks: tuple[int, ...]
    error: float  # of the worst tensor, as is the bound
    bound: float
    diagnosis: Cause | None
    marks: tuple[Mark, ...] = field(default=(), repr=False, compare=False)  # of each bad step
    race: Race | None = None  # each pair of places is a finding of its own

    @classmethod
    def of_race(cls, race: Race, step: int, situation: str) -> "Finding":
        return cls(
            step=step,
            situation=situation,
            quantity="race",
            tensors=(race.tensor,),
            ranks=race.ranks,
            error=1.0,
            bound=0.0,
            diagnosis=race.cause,
            marks=(Mark(step, (race.tensor,)),),
            race=race,
        )

    @property
    def cause(self) -> str:
        """The diagnosis in words. It is empty where nothing explains the error."""
        return str(self.diagnosis) if self.diagnosis else ""

    def is_in(self, situations: Collection[str]) -> bool:
        """In any, if none is named. The step after an evaluation pass is training too."""
        names = {self.situation, self.situation.replace("after evaluating", "training")}
        return not situations or not names.isdisjoint(situations)

    @property
    def headline(self) -> str:
        return f"{self.quantity} at step {self.step} ({self.situation})"

    @property
    def label(self) -> str:
        """What tells it from the other findings of its run."""
        if self.race:
            return f"race between {' and '.join(self.race.places)}"
        return self.headline

    @property
    def _is_a_yes_or_no(self) -> bool:
        has_no_size = all(mark.size is None for mark in self.marks)
        return bool(self.cause) and (self.error, self.bound) == (1, 0) and has_no_size

    def lines(self) -> list[str]:
        noun = "ranks" if len(self.ranks) > 1 else "rank"
        opening = f"first bad: {self.headline}, seen on {noun} {', '.join(map(str, self.ranks))}"
        if self.race:
            return [opening, *self.race.lines()]
        if self._is_a_yes_or_no:
            error = ""
        elif self.bound > 0:
            error = error_against_bound(self.error, self.bound)
        else:
            error = f"{self.error:.3g} where it must be exact"
        return [opening, *fault_lines(self.tensors, error, self.diagnosis)]


@dataclass(frozen=True)
class Verdict:
    findings: tuple[Finding, ...]  # in the order in which they happened
    doubts: tuple[str, ...]  # why agreement cannot be concluded
    comparisons: int
    closest: float  # the largest share of its bound that a passing comparison reached
    loose_close: bool | None  # None where the loose comparison was not run beside
    notes: tuple[str, ...]
    first_module: tuple[str, str] | None = None  # its name, and what is wrong with it
    caught: str = ""  # for an agreement, how large an error would have shown
    unjudged: tuple[str, ...] = ()  # what was left out, and why
    baseline_holds: bool = True  # DDP itself was as near the truth as rounding allows
    # Every comparison that has a bound, and the exact ones that failed.
    measures: tuple[Measure, ...] = field(default=(), repr=False, compare=False)

    @property
    def outcome(self) -> Outcome:
        if self.findings:
            return Outcome.DIVERGES
        return Outcome.CANNOT_JUDGE if self.doubts else Outcome.AGREES

    @property
    def first_in_a_pass(self) -> Finding | None:
        """The earliest wrong gradient, or else loss. It names the tensors whose gradient is."""
        wrong = [finding for finding in self.findings if finding.quantity in ("gradient", "loss")]
        return min(wrong, key=lambda f: (f.step, f.quantity != "gradient"), default=None)

    def followed_by(self, later: "Verdict") -> "Verdict":
        """Of two runs that must both agree."""
        raced = {finding.label for finding in self.findings if finding.race}
        return Verdict(
            findings=(*self.findings, *(f for f in later.findings if f.label not in raced)),
            doubts=tuple(dict.fromkeys(self.doubts + later.doubts)),
            comparisons=self.comparisons + later.comparisons,
            closest=max(self.closest, later.closest),
            caught=self.caught or later.caught,
            loose_close=self.loose_close,
            notes=tuple(dict.fromkeys(self.notes + later.notes)),
            baseline_holds=self.baseline_holds and later.baseline_holds,
            measures=self.measures + later.measures,
        )

    def lines(self) -> list[str]:
        if self.findings:
            first, *others = self.findings
            lines = first.lines()
            if self.first_module and not first.race:
                name, fault = self.first_module
                lines[1:1] = [f"first module: {name or 'the model itself'}", f"  {fault}"]
            # What was wrong before an evaluation pass is no second fault after it.
            wrong = {f.quantity for f in self.findings if (f.step, f.situation) == (1, "training")}
            wrong.discard("race")
            others = [
                o for o in others if o.situation != "after evaluating" or o.quantity not in wrong
            ]
            if others:
                lines.append(f"also: {shortlist(tuple(other.label for other in others))}")
            raced = next((finding for finding in self.findings if finding.race), first)
            if raced.race and raced is not first:  # the numbers say nothing of it
                lines += [f"{raced.headline}:", *(f"  {line}" for line in raced.race.lines())]
        elif self.doubts:
            lines = [f"because: {doubt}" for doubt in self.doubts[:NAMES_SHOWN]]
        else:
            lines = [
                f"{self.comparisons} comparisons; the closest at {self.closest:.2f} of its bound"
            ]
            if self.caught:
                lines.append(f"would have caught: {self.caught}")
        if self.unjudged:
            lines.append(f"not judged: {'; '.join(self.unjudged)}")
        if self.findings and self.notes:  # a divergence must read in ten lines
            return [*lines, f"note: {'; '.join(self.notes)}"]
        return lines + [f"note: {note}" for note in self.notes]
