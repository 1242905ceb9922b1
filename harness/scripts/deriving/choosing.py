"""Gives the judge its baseline: the one that the user has written, a derived one, or none.

A user who writes a baseline says that the command must train like it. One that we have derived says
less: a script may choose its learning rate or its length by the number of ranks, on purpose. So
beside a derived baseline, the checkers' results are reviewed.
"""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence

from harness import emulated
from harness.causes import Cause
from harness.causes import scripts as causes
from harness.checkers.base import Checker, Compared, Context, Doubt, Note, NotJudged, Result
from harness.checkers.feeding import run_checkers
from harness.checkers.gradient import Gradients
from harness.checkers.hyperparameters import Hyperparameters
from harness.checkers.sample_order import SampleOrder
from harness.events.recording import Recording
from harness.scripts.baseline import BaselineRuns
from harness.scripts.command import CommandRun
from harness.scripts.comparison import NO_BASELINE, Comparison
from harness.scripts.deriving.one_process import NoBaseline, Search
from harness.scripts.deriving.review import GradientReview
from harness.scripts.deriving.settings import flags_in, named
from harness.scripts.deriving.starts import Start
from harness.scripts.handing_over import KeptSamples
from harness.scripts.launching import Launcher
from harness.scripts.placed_results import as_far_as_confirmed
from harness.scripts.warm import can_pause
from harness.startup import helps

# Why a rate is not the baseline's, where nobody would choose that.
_FAULTS_OF_A_SCHEDULE = (causes.schedule_too_fast, causes.schedule_restarted)

ResultsByChecker = Mapping[type[Checker], list[Result]]


class ChosenBaseline:
    def __init__(
        self, comparison: Comparison, run: Recording, command: CommandRun, launcher: Launcher
    ) -> None:
        """Makes its first run. Raises `CannotJudge` only for a baseline that the user wrote."""
        self._comparison, self._run, self._launcher = comparison, run, launcher
        self._command = command
        self._kept_samples = KeptSamples(comparison.command, command.folder, launcher)
        self.runs: BaselineRuns | None = None
        self.lines: list[str] = []  # that were derived, and that the verdict rests on
        self._search: Search | None = None
        self._launches: list[Start] = []
        self._why_none = ""
        if comparison.baseline is None:
            try:
                self._derive()
            except NoBaseline as error:
                self._why_none = str(error)
        elif comparison.baseline != NO_BASELINE:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            is_our_choice = visible == emulated.variables()["CUDA_VISIBLE_DEVICES"]
            may_take_one_gpu = comparison.backend == "emulated" and is_our_choice
            self.runs = self._run_baseline(comparison.baseline, may_take_one_gpu)

    def _run_baseline(self, line: str, may_take_one_gpu: bool = False) -> BaselineRuns:
        runs = BaselineRuns(
            line,
            self._run,
            self._command.folder,
            self._launcher,
            may_take_one_gpu,
            self._comparison.layout,
            kept_samples=self._kept_samples,
        )
        if f"{helps.WHOLE_BATCH}=1" in line:
            runs.give_the_whole_batch()
        return runs

    def _try_baseline(self, line: str) -> BaselineRuns:
        with self._launcher.trying():
            return self._run_baseline(line)

    def _derive(self) -> None:
        for step in self._run.steps:
            if step.number == 1 or (step.resumes and step.process.is_new_launch):
                file = self._command.folder.path / step.process.start
                start = Start.read(file) if file.is_file() else None
                if start is None:
                    raise NoBaseline("its training is not started from a file or a module")
                self._launches.append(start)
        is_one_program = can_pause(self._comparison.command)
        self._search = Search(
            self._comparison.command,
            self._run,
            self._launches,
            self._try_baseline,
            prepares_files=self._command.first_write < self._launches[0].time
            and not is_one_program,
            spans_nodes=self._launcher.has_used_other_nodes,
        )
        line, self.runs = self._search.whole_batch()
        self.lines = [line]

    def reviewed(self, by_checker: ResultsByChecker, context: Context) -> list[Result]:
        """The results of all these checkers. It may run further baselines."""
        results = dict(by_checker)
        if self._search and self.runs:
            review = GradientReview(self._search, self.runs, _gradient_judge(context))
            results[Gradients] = review.reviewed(results[Gradients])
            if review.plain:
                self.lines.append(review.plain.line)
            results[Hyperparameters] = list(self._of_the_rate(results[Hyperparameters]))
            results[SampleOrder] = list(self._of_the_length(results[SampleOrder]))
        joined = [result for of_a_checker in results.values() for result in of_a_checker]
        return [*joined, *self._without_one()]

    def _without_one(self) -> Iterator[Result]:
        if not self._why_none:
            return
        yield Doubt(
            "no baseline could be derived. Give one with --baseline, or give `--baseline none` "
            f"for only the checks that need none. The reason: {self._why_none}"
        )
        if any(process.had_dropout for process in self._run.processes):
            yield NotJudged("dropout", "which was turned off")

    def _of_the_rate(self, results: Sequence[Result]) -> Iterator[Result]:
        """A rate that differs for all parameters alike may follow the ranks on purpose."""
        rates = [r for r in results if isinstance(r, Compared)]
        rates = [rate for rate in rates if rate.figure.quantity == "learning rate"]
        wrong = [rate for rate in rates if not rate.figure.passes]
        if not wrong or self._is_a_fault_of_the_rate(wrong, rates):
            yield from results
            return
        excused = set(map(id, wrong))
        yield from (result for result in results if id(result) not in excused)
        factors = [rate.figure.fit.factor for rate in wrong if rate.figure.fit]
        why = f"as it is not one process's from step {wrong[0].moment.step} on"
        if math.isclose(min(factors), max(factors), rel_tol=1e-4):
            why = f"as it is {factors[0]:.3g} times one process's"
        yield NotJudged("the learning rate", f"{why}, which the script may intend")

    def _is_a_fault_of_the_rate(self, wrong: list[Compared], rates: list[Compared]) -> bool:
        first = wrong[0]
        why = dict(first.figure.cause.details).get("why") if first.figure.cause else None
        if isinstance(why, Cause) and any(map(why.is_a, _FAULTS_OF_A_SCHEDULE)):
            # A baseline that drew smaller batches has longer epochs, and so a slower schedule.
            return helps.WHOLE_BATCH not in self.lines[0] or why.is_a(causes.schedule_restarted)
        in_that_step = [rate.figure for rate in rates if rate.moment == first.moment]
        if any(figure.passes and figure.fit and figure.fit.truth for figure in in_that_step):
            return True
        is_after_a_resume = any(step.resumes for step in self._run.steps[: first.moment.step])
        rate_flags = {
            tuple(flag.words for flag in named(flags_in(start.arguments), r".*(lr|rate|warm).*"))
            for start in self._launches
        }
        has_one_size = len({len(step.ranks) for step in self._run.steps}) == 1
        return is_after_a_resume and has_one_size and len(rate_flags) == 1

    def _of_the_length(self, results: Sequence[Result]) -> Iterator[Result]:
        """A script may count its length in passes, or in the batches of one rank."""
        for result in results:
            cause = result.figure.cause if isinstance(result, Compared) else None
            if cause and cause.is_a(causes.ends_late):
                steps = dict(cause.details)["baseline_steps"]
                yield NotJudged(f"the gradient after step {steps}", "where the baseline ends")
            elif cause and cause.is_a(causes.ends_early):
                yield Note(
                    f"one process takes more steps than the command's {len(self._run.steps)}"
                )
            else:
                yield result


def _gradient_judge(context: Context) -> Callable[[BaselineRuns], list[Result]]:
    def judge_beside(baseline: BaselineRuns) -> list[Result]:
        beside = Context(
            baseline.command,
            baseline,
            steps_asked_for=context.steps_asked_for,
            is_emulated=context.is_emulated,
        )
        results = run_checkers([Gradients], baseline.command.events(), beside)
        if baseline.placement:
            return as_far_as_confirmed(results, baseline.placement, baseline.run)
        return results

    return judge_beside
