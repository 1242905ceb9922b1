"""Gives the judge its baseline: the one that the user has written, a derived one, or none."""

import os
from collections.abc import Callable, Iterator, Mapping

from harness import emulated
from harness.checkers.base import Checker, Context, Doubt, NotJudged, Result
from harness.checkers.feeding import run_checkers
from harness.checkers.gradient import Gradients
from harness.checkers.hyperparameters import Hyperparameters
from harness.checkers.sample_order import SampleOrder
from harness.events.recording import Recording
from harness.scripts.baseline import BaselineRuns
from harness.scripts.command import CommandRun
from harness.scripts.comparison import NO_BASELINE, Comparison
from harness.scripts.deriving.epochs import missing_set_epoch, with_any_remainder
from harness.scripts.deriving.intended import Rates, with_any_length
from harness.scripts.deriving.one_process import NoBaseline, Search
from harness.scripts.deriving.review import GradientReview
from harness.scripts.deriving.starts import Start
from harness.scripts.handing_over import KeptSamples
from harness.scripts.launching import Launcher
from harness.scripts.placed_results import as_far_as_confirmed
from harness.scripts.warm import can_pause
from harness.startup import helps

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
        self._launcher.add_secrets(self._launches[0].secrets)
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
            run, one_process = context.run, self.runs.run
            for kind in (Gradients, SampleOrder):
                results[kind] = list(with_any_remainder(results[kind], run, one_process))
            review = GradientReview(self._search, self.runs, _gradient_judge(context))
            results[Gradients] = review.reviewed(results[Gradients])
            if review.plain:
                self.lines.append(review.plain.line)
            rates = Rates(run, one_process, self._launches, line=self.lines[0])
            results[Hyperparameters] = rates.reviewed(results[Hyperparameters])
            results[Gradients] = rates.with_any_effect(results[Gradients])
            results[SampleOrder] = [*with_any_length(results[SampleOrder]), *missing_set_epoch(run)]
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
