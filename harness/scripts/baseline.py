"""Runs the baseline from the command's weights, and again whenever a checker asks."""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from harness.checkers.base import Rerun
from harness.checkers.effect import judged_by_effect
from harness.checkers.replicas import require_equal_replicas
from harness.checkers.sample_order import EVERYTHING, Share
from harness.events.recording import Recording, read_events
from harness.events.tensors import TensorStore
from harness.judge.verdict import CannotJudge
from harness.placing.confirming import confirm
from harness.placing.held import has_distinct_ranks, has_the_same_tensors, held_tensors
from harness.placing.placement import Placement
from harness.placing.renaming import renamed
from harness.placing.search import placements
from harness.placing.translating import translated
from harness.scripts.folder import Forced, Plan, RunFolder
from harness.scripts.forced_weights import ForcedWeights
from harness.scripts.handing_over import NOISE, TENSORS, HandOver, KeptSamples, Way, delete_tensors
from harness.scripts.launching import Launcher

_ON_ONE_GPU = "export CUDA_VISIBLE_DEVICES=0\n"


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
        layout: str | None = None,
        *,
        kept_samples: KeptSamples,
    ) -> None:
        """`may_take_one_gpu` says that the number of GPUs was our choice, and not the user's."""
        self._line, self.command, self._launcher = line, command, launcher
        self._command_folder = command_folder
        self.placement: Placement | None = None  # if the two do not hold the same tensors
        self._other_placements: Iterator[Placement] = iter(())
        steps = len(command.steps)
        if not command_folder.is_finished():
            steps += 1  # the command came to its own end, and the baseline must end there too
        self._plan = Plan(
            steps=steps,
            most_attempts=steps,
            is_baseline=True,
            keeps_weights=bool(judged_by_effect(command)),
            without_dropout=True,
            vocabularies=command.steps[0].process.vocabularies,
            seeds=[began.process.seeds for began in command.steps[0].began.values()],
        )
        if layout or has_distinct_ranks(command) or not self._runs_as_it_is(may_take_one_gpu):
            self._place(layout, may_take_one_gpu)
        _require_comparable(self.command, self.run)
        self.unordered_run: Recording | None = None
        self._own_run, self._way = self.run, Way()
        self._hand_over = HandOver(kept_samples)
        self._hand_over_the_samples(EVERYTHING)
        self._try_other_placements()

    @property
    def was_forked(self) -> bool:
        return self._launcher.has_forked

    def _first_run(self, plan: Plan, may_take_one_gpu: bool, purpose: str = "") -> Recording:
        if may_take_one_gpu and not self._line.startswith(_ON_ONE_GPU):
            with contextlib.suppress(CannotJudge):
                run = self._record(plan, purpose)
                match = self.command.steps[0].match(run.steps[0])
                if match.theirs <= match.ours:
                    return run
                delete_tensors(run)
            # Trainer and Lightning take all the GPUs that there are.
            self._line = _ON_ONE_GPU + self._line
        return self._record(plan, purpose)

    def _force(self, table: ForcedWeights) -> None:
        """From now on, its runs are given these weights."""
        file = table.write_to(self._command_folder, f"weights-{len(self._launcher.folders)}")
        self._forced = Forced(table=file)
        self._plan = replace(self._plan, forced=self._forced)

    def _runs_as_it_is(self, may_take_one_gpu: bool) -> bool:
        """Makes the first run. Returns whether its tensors were the command's, by their names."""
        self._force(ForcedWeights.of(self.command))
        self.run = self._first_run(self._plan, may_take_one_gpu)
        if has_the_same_tensors(self.command, self.run):
            return True
        delete_tensors(self.run)
        return False

    def _place(self, layout: str | None, may_take_one_gpu: bool) -> None:
        """Finds the command's tensors in the baseline's own weights, and makes the first run."""
        steps = max(held.step.number for held in held_tensors(self.command))
        # Only in its second step does a rank know when the last of its optimizers has stepped.
        steps = min(max(steps, self.command.taken[0].number, 2), self._plan.steps)
        plan = replace(
            self._plan, steps=steps, most_attempts=steps, forced=None, keeps_gradients=True
        )
        survey = self._first_run(plan, may_take_one_gpu, " for its own weights")
        self._other_placements = placements(self.command, survey, layout)
        self._use(next(self._other_placements))

    def _use(self, placement: Placement) -> None:
        self.command = placement.command
        self._plan = replace(self._plan, keeps_weights=bool(judged_by_effect(self.command)))
        if placement.changes_nothing:
            self._force(ForcedWeights.of(self.command))
        else:
            self.placement, self._plan = placement, replace(self._plan, keeps_gradients=True)
            self._force(ForcedWeights.of_a_placement(placement))
        self.run = self._record(self._plan)

    def _try_other_placements(self) -> None:
        """Until one is confirmed. Only a baseline with the command's samples can tell."""
        match = self.command.steps[0].match(self.run.steps[0])
        if self.placement is None or (match.is_seen and not match.is_same):
            return
        best, best_fit = self.placement, confirm(self.placement, self.run)
        for placement in self._other_placements if best_fit.unconfirmed else ():
            delete_tensors(self.run)
            self._use(placement)
            fit = confirm(placement, self.run)
            if not fit.unconfirmed:
                return
            if (len(fit.unconfirmed), fit.loss_gap) < (len(best_fit[0]), best_fit.loss_gap):
                best, best_fit = placement, fit
        if self.placement is not best:
            delete_tensors(self.run)
            self._use(best)

    def give_the_whole_batch(self) -> None:
        """Although it has drawn another number of samples. If that fails, `run` stays as it is."""
        with contextlib.suppress(CannotJudge):
            self._hand_over_the_samples(Share(may_resize=True))
        self._try_other_placements()

    def _hand_over_the_samples(self, share: Share) -> None:
        """If that can help, this run and all later ones get the command's samples and noise."""
        for way, plan, run in self._hand_over.attempts(
            self.command, self._own_run, self._plan, share, self._record
        ):
            delete_tensors(self.run)
            self._way, self._plan, self.run = way, plan, run
            if way.indices or way.kinds != NOISE:
                self.unordered_run = self._own_run

    @contextlib.contextmanager
    def rerun(self, how: Rerun) -> Iterator[Recording]:
        forced = replace(
            self._forced,
            jitter=how.jitter,
            first_jittered_step=how.first_jittered_step,
            repeats_step=how.repeats_step,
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
        if how.other_random_numbers:
            plan = replace(plan, given_samples="")
        if how.repeats_step:
            repeated = [self.command.steps[how.repeats_step - 1]] * steps
            way = self._way._replace(kinds=TENSORS) if how.repeats_tensors else self._way
            plan = self._hand_over.plan_for(way, repeated, self._own_run, plan)

        def record(plan: Plan, purpose: str = "") -> Recording:
            return self._record(plan, f" {how.purpose}", how.is_fresh)

        if how.samples_of is None:
            recording = record(plan)
        else:
            share = Share(how.samples_of, how.micro_batch, may_resize=True)
            recording = self._hand_over.run_on(share, self.command, self._own_run, plan, record)
        yield recording
        delete_tensors(recording)

    def _record(self, plan: Plan, purpose: str = "", is_fresh: bool = False) -> Recording:
        folder = self._launcher.run(self._line, plan, "the baseline", purpose, fresh=is_fresh)
        run = read_recording(folder, is_baseline=True)
        if self.placement is None:
            return run
        run = renamed(run, self.placement.baseline_names)
        require_equal_replicas(run)
        return translated(run, self.placement)


def _require_comparable(command: Recording, baseline: Recording) -> None:
    if command.abandoned and any(step.resumes for step in baseline.steps):
        raise CannotJudge(
            "the command takes steps again after its resume: give a baseline that runs through"
        )
