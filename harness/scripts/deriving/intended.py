"""Takes back the findings on what a script may choose by its ranks: its rate and its length.

A user who writes a baseline says that the command must train like it. One that we have derived says
less, so such a difference is only listed, unless it has a cause that nobody would choose.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from harness.causes import Cause
from harness.causes import scripts as causes
from harness.checkers.base import Compared, Doubt, Note, NotJudged, Result
from harness.events.recording import Recording
from harness.scripts.deriving.settings import flags_in, named
from harness.scripts.deriving.starts import Start
from harness.startup import helps


class Rates:
    def __init__(
        self,
        run: Recording,
        one_process: Recording,
        launches: Sequence[Start] = (),
        line: str = "",
    ) -> None:
        """`line` is that of the one process."""
        self._run, self._one_process, self._launches = run, one_process, launches
        self._has_longer_epochs = helps.WHOLE_BATCH in line  # it draws less than it is given
        self._has_enlarged_batches = helps.BATCH_TIMES in line
        self._first_excused: int | None = None  # a step

    def reviewed(self, results: Sequence[Result]) -> list[Result]:
        """`results` are those of the hyperparameters' checker."""
        compared = [result for result in results if isinstance(result, Compared)]
        rates = [result for result in compared if result.figure.quantity == "learning rate"]
        wrong = [rate for rate in rates if not rate.figure.passes]
        if not wrong or self._is_a_fault(wrong[0], rates):
            return list(results)
        self._first_excused = wrong[0].moment.step
        excused = [rate for rate in wrong if not _has_the_cause(rate, causes.schedule_restarted)]
        factors = [rate.figure.fit.factor for rate in excused if rate.figure.fit]
        why = f"as it is not one process's from step {wrong[0].moment.step} on"
        if len(factors) > 1 and math.isclose(min(factors), max(factors), rel_tol=1e-4):
            why = f"as it is {factors[0]:.3g} times one process's"
        taken_back = set(map(id, excused))
        kept = [result for result in results if id(result) not in taken_back]
        if self._has_enlarged_batches and self._is_too_fast(wrong[0]):
            text = (
                "the schedule runs faster than in one process. That is a fault if it is stepped "
                "once for each rank, and none if its length is worked out from the batch size: "
                "give the script a flag for that size"
            )
            return [*kept, Doubt(text)]
        return [*kept, NotJudged("the learning rate", f"{why}, which the script may intend")]

    def with_any_effect(self, results: Sequence[Result]) -> list[Result]:
        """After `reviewed`, for the gradient's checker. Another rate moves weights otherwise."""
        doubt = Doubt(
            "the optimizer's step can only be held to the baseline's, and one process has another "
            "learning rate: give --baseline with the command's"
        )

        def is_in_doubt(result: Result) -> bool:
            if self._first_excused is None or not isinstance(result, Compared):
                return False
            is_wrong = result.figure.quantity == "update" and not result.figure.passes
            return is_wrong and result.moment.step >= self._first_excused

        return [doubt if is_in_doubt(result) else result for result in results]

    def _is_a_fault(self, first: Compared, rates: Sequence[Compared]) -> bool:
        if _has_the_cause(first, causes.schedule_restarted):
            return True
        if _has_the_cause(first, causes.schedule_too_fast):
            # A script that does not know of its larger batches may count on longer epochs.
            may_be_its_length = self._has_enlarged_batches and "micro-batch" not in _units(first)
            return self._is_too_fast(first) and not may_be_its_length
        in_that_step = [rate.figure for rate in rates if rate.moment == first.moment]
        if any(figure.passes and figure.fit and figure.fit.truth for figure in in_that_step):
            return True  # only some parameters have another rate
        is_after_a_resume = any(step.resumes for step in self._run.steps[: first.moment.step])
        return is_after_a_resume and self._launches_are_alike()

    def _is_too_fast(self, rate: Compared) -> bool:
        """During a linear warm-up, a rate that is scaled by the ranks looks just the same."""
        if not _has_the_cause(rate, causes.schedule_too_fast) or self._has_longer_epochs:
            return False
        peaks = [_peak_rate(run, rate.figure.tensor) for run in (self._run, self._one_process)]
        if peaks == [None, None] and _units(rate) == ("rank",):
            return False  # it sets its rate by hand, and has no scheduler to step too often
        return peaks[0] == peaks[1]

    def _launches_are_alike(self) -> bool:
        flags = {
            tuple(flag.words for flag in named(flags_in(start.arguments), r".*(lr|rate|warm).*"))
            for start in self._launches
        }
        return len(flags) <= 1 and len({len(step.ranks) for step in self._run.steps}) == 1


def _why(rate: Compared) -> Cause | None:
    return dict(rate.figure.cause.details).get("why") if rate.figure.cause else None


def _has_the_cause(rate: Compared, kind: Callable[..., Cause]) -> bool:
    why = _why(rate)
    return why is not None and why.is_a(kind)


def _units(rate: Compared) -> tuple[str, ...]:
    """For each of which a schedule that is too fast may have been stepped."""
    why = _why(rate)
    return dict(why.details).get("units", ()) if why else ()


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
