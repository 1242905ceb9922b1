"""Runs the baseline from the command's weights, as often as the judging asks."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator, Mapping

from harness.judge.verdict import CannotJudge
from harness.scripts.folder import Forced, Plan
from harness.scripts.judging.samples import match_of
from harness.scripts.launching import Launcher
from harness.scripts.recording import Recording
from harness.scripts.records import Part


class BaselineRuns:
    def __init__(self, line: str, run: Recording, launcher: Launcher, may_narrow: bool) -> None:
        """`may_narrow` says that the number of GPUs is our choice, and not the user's."""
        self._line, self._run, self._launcher = line, run, launcher
        self._may_narrow = may_narrow
        self._forced = Forced(run.blobs.folder, run.weights())
        steps = len(run.steps) + (not run.was_ended)  # to see whether it ends there too
        self._plan = Plan(
            steps=steps,
            most_attempts=steps,
            is_baseline=True,
            without_dropout=True,
            forced=self._forced,
            seeds=[opening.process.seeds for opening in run.steps[0].openings.values()],
        )

    def first(self) -> Recording:
        if self._may_narrow:
            with contextlib.suppress(CannotJudge):
                baseline = self._recorded(self._plan, "")
                match = match_of(self._run.steps[0], baseline.steps[0])
                if match.theirs <= match.ours:
                    return baseline
            # Trainer and Lightning take all the GPUs that there are.
            self._line = f"export CUDA_VISIBLE_DEVICES=0\n{self._line}"
        return self._recorded(self._plan, "")

    def in_order(self, draws: Mapping[int, Mapping[int, list[int]]]) -> Recording:
        """This run and all later ones read these indices of their data."""
        self._plan = dataclasses.replace(self._plan, draws=draws)
        return self._recorded(self._plan, " in the command's order")

    def jittered(
        self, purpose: str, jitter: float, first_step: int = 1
    ) -> contextlib.AbstractContextManager[Recording]:
        by_step = dict.fromkeys(range(first_step, self._plan.steps + 1), jitter)
        plan = dataclasses.replace(self._plan, forced=self._forced._replace(jitter=by_step))
        return self._discarded_after(plan, purpose)

    def between_steps(
        self, other_random_numbers: bool = False
    ) -> contextlib.AbstractContextManager[Recording]:
        """It is given the weights that the command's optimizer left, to do with as it will."""
        left: dict[str, dict[int, list[Part]]] = {}
        for step in self._run.steps:
            for name in step.after.of:
                left.setdefault(name, {})[step.number] = step.after.parts(name)
        plan = dataclasses.replace(self._plan, forced=self._forced._replace(left=left))
        if other_random_numbers:
            plan = dataclasses.replace(plan, other_random_numbers=True, seeds=())
        return self._discarded_after(plan, " for what it does between steps")

    def drawn_anew(self) -> contextlib.AbstractContextManager[Recording]:
        """One step from weights of its own, with other random numbers than before."""
        plan = Plan(
            steps=1,
            most_attempts=1,
            is_baseline=True,
            without_dropout=True,
            other_random_numbers=True,
        )
        return self._discarded_after(plan, " to see which weights it draws at random")

    @contextlib.contextmanager
    def _discarded_after(self, plan: Plan, purpose: str) -> Iterator[Recording]:
        recording = self._recorded(plan, purpose)
        yield recording
        shutil.rmtree(recording.blobs.folder)

    def _recorded(self, plan: Plan, purpose: str) -> Recording:
        folder = self._launcher.run(self._line, plan, "the baseline", purpose)
        return Recording(folder, "the baseline")
