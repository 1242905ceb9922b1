"""Takes back the findings on what a script may choose by its ranks: its rate and its length.

A user who writes a baseline says that the command must train like it. One that we have derived says
less, so such a difference is only listed, unless it has a cause that nobody would choose.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from harness.causes import Cause
from harness.causes import scripts as causes
from harness.checkers.base import Compared, Note, NotJudged, Result
from harness.events.recording import Recording
from harness.scripts.deriving.settings import flags_in, named
from harness.scripts.deriving.starts import Start


class Rates:
    def __init__(
        self,
        run: Recording,
        one_process: Recording,
        launches: Sequence[Start] = (),
        has_longer_epochs: bool = False,
    ) -> None:
        """One process `has_longer_epochs` if it draws smaller batches than it is given."""
        self._run, self._one_process = run, one_process
        self._launches, self._has_longer_epochs = launches, has_longer_epochs

    def reviewed(self, results: Sequence[Result]) -> list[Result]:
        """`results` are those of the hyperparameters' checker."""
        compared = [result for result in results if isinstance(result, Compared)]
        rates = [result for result in compared if result.figure.quantity == "learning rate"]
        wrong = [rate for rate in rates if not rate.figure.passes]
        if not wrong or self._is_a_fault(wrong[0], rates):
            return list(results)
        excused = [rate for rate in wrong if not _has_the_cause(rate, causes.schedule_restarted)]
        factors = [rate.figure.fit.factor for rate in excused if rate.figure.fit]
        why = f"as it is not one process's from step {wrong[0].moment.step} on"
        if len(factors) > 1 and math.isclose(min(factors), max(factors), rel_tol=1e-4):
            why = f"as it is {factors[0]:.3g} times one process's"
        taken_back = set(map(id, excused))
        kept = [result for result in results if id(result) not in taken_back]
        return [*kept, NotJudged("the learning rate", f"{why}, which the script may intend")]

    def _is_a_fault(self, first: Compared, rates: Sequence[Compared]) -> bool:
        if _has_the_cause(first, causes.schedule_restarted):
            return True
        if _has_the_cause(first, causes.schedule_too_fast):
            # During a linear warm-up, a rate that is scaled by the ranks looks just the same.
            peaks = [_peak_rate(run, first.figure.tensor) for run in (self._run, self._one_process)]
            return peaks[0] == peaks[1] and not self._has_longer_epochs
        in_that_step = [rate.figure for rate in rates if rate.moment == first.moment]
        if any(figure.passes and figure.fit and figure.fit.truth for figure in in_that_step):
            return True  # only some parameters have another rate
        is_after_a_resume = any(step.resumes for step in self._run.steps[: first.moment.step])
        return is_after_a_resume and self._launches_are_alike()

    def _launches_are_alike(self) -> bool:
        flags = {
            tuple(flag.words for flag in named(flags_in(start.arguments), r".*(lr|rate|warm).*"))
            for start in self._launches
        }
        return len(flags) <= 1 and len({len(step.ranks) for step in self._run.steps}) == 1


def _has_the_cause(rate: Compared, kind: Callable[..., Cause]) -> bool:
    why = dict(rate.figure.cause.details).get("why") if rate.figure.cause else None
    return isinstance(why, Cause) and why.is_a(kind)


def _peak_rate(run: Recording, name: str) -> float | None:
    """As torch's schedulers note it in the optimizer."""
    groups = next((step.groups[name] for step in run.steps if name in step.groups), None)
    return groups[0].settings.get("initial_lr") if groups else None


def with_any_length(results: Sequence[Result]) -> Iterator[Result]:
    """A script may count its length in passes, or in the batches of one rank."""
    for result in results:
        cause = result.figure.cause if isinstance(result, Compared) else None
        if cause and cause.is_a(causes.ends_late):
            steps = dict(cause.details)["baseline_steps"]
            yield NotJudged(f"the gradient after step {steps}", "where the baseline ends")
        elif cause and cause.is_a(causes.ends_early):
            steps = dict(cause.details)["steps"]
            yield Note(f"the command ends after {steps} steps, and one process goes on")
        else:
            yield result
