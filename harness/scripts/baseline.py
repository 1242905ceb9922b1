"""Runs the baseline from the command's weights, and again whenever a checker asks."""

import contextlib
import shutil
from collections.abc import Iterator

from msgspec.structs import replace

from harness.checkers.base import Rerun
from harness.checkers.sample_order import (
    baselines_indices,
    commands_indices,
    indices_to_draw,
    swaps_by_step,
)
from harness.events.recording import Recording, read_events
from harness.events.tensors import TensorStore
from harness.judge.verdict import CannotJudge, shortlist
from harness.scripts.folder import Forced, Plan, RunFolder
from harness.scripts.forced_weights import ForcedWeights
from harness.scripts.launching import Launcher


def read_recording(folder: RunFolder, is_baseline: bool = False) -> Recording:
    return Recording(read_events(folder.log), TensorStore(folder.tensors), is_baseline)


class BaselineRuns:
    def __init__(
        self,
        line: str,
        command: Recording,
        command_folder: RunFolder,
        launcher: Launcher,
        may_take_one_gpu: bool,
    ) -> None:
        """`may_take_one_gpu` says that the number of GPUs was our choice, and not the user's."""
        self._line, self._command, self._launcher = line, command, launcher
        ForcedWeights.of(command).write_to(command_folder)
        self._forced = Forced(command_folder=str(command_folder.path))
        steps = len(command.steps)
        if not command_folder.is_finished():
            steps += 1  # the command came to its own end, and the baseline must end there too
        self._plan = Plan(
            steps=steps,
            most_attempts=steps,
            is_baseline=True,
            without_dropout=True,
            forced=self._forced,
            seeds=[began.process.seeds for began in command.steps[0].began.values()],
        )
        self.run = self._first_run(may_take_one_gpu)
        _require_comparable(command, self.run)
        self.unordered_run: Recording | None = None
        if not command.steps[0].match(self.run.steps[0]).is_same:
            self._hand_over_the_order()

    @property
    def was_forked(self) -> bool:
        return self._launcher.has_forked

    def _first_run(self, may_take_one_gpu: bool) -> Recording:
        if may_take_one_gpu:
            with contextlib.suppress(CannotJudge):
                run = self._record(self._plan)
                match = self._command.steps[0].match(run.steps[0])
                if match.theirs <= match.ours:
                    return run
                _delete_tensors(run)
            # Trainer and Lightning take all the GPUs that there are.
            self._line = f"export CUDA_VISIBLE_DEVICES=0\n{self._line}"
        return self._record(self._plan)

    def _hand_over_the_order(self) -> None:
        """If that can help, this run and all later ones read the command's indices."""
        swaps_of = swaps_by_step(self._command, self.run)
        first = swaps_of.get(1, [])
        if commands_indices(first) == baselines_indices(first):
            return
        self._plan = replace(self._plan, indices=indices_to_draw(swaps_of, self.run))
        self.unordered_run = self.run
        _delete_tensors(self.unordered_run)
        self.run = self._record(self._plan, " in the command's order")

    @contextlib.contextmanager
    def rerun(self, how: Rerun) -> Iterator[Recording]:
        forced = replace(
            self._forced,
            jitter=how.jitter,
            first_jittered_step=how.first_jittered_step,
            shows_changes_between_steps=how.shows_changes_between_steps,
        )
        steps = how.steps or self._plan.steps
        plan = replace(
            self._plan,
            steps=steps,
            most_attempts=steps,
            forced=None if how.keeps_its_weights else forced,
            other_random_numbers=how.other_random_numbers,
            seeds=[] if how.other_random_numbers else self._plan.seeds,
        )
        recording = self._record(plan, f" {how.purpose}", how.is_fresh)
        yield recording
        _delete_tensors(recording)

    def _record(self, plan: Plan, purpose: str = "", is_fresh: bool = False) -> Recording:
        folder = self._launcher.run(self._line, plan, "the baseline", purpose, fresh=is_fresh)
        return read_recording(folder, is_baseline=True)


def _delete_tensors(recording: Recording) -> None:
    assert recording.store.folder is not None
    shutil.rmtree(recording.store.folder)


def _require_comparable(command: Recording, baseline: Recording) -> None:
    for one, other in ((command, baseline), (baseline, command)):
        known = {name for step in other.steps for name in step.first_names}
        trained = dict.fromkeys(n for step in one.steps[: len(other.steps)] for n in step.before)
        if lacking := tuple(name for name in trained if name not in known):
            raise CannotJudge(
                f"{one.who} trains parameters that {other.who} lacks: {shortlist(lacking)}"
            )
    if command.abandoned and any(step.resumes for step in baseline.steps):
        raise CannotJudge(
            "the command takes steps again after its resume: give a baseline that runs through"
        )
