"""Gives a baseline the command's samples and noise, where its own are others.

Whatever the baseline is given, it no longer computes, and a fault in it is copied. So the
hand-over happens as early on the samples' way as it can. Each of these is tried in turn:

1. The indices that its DataLoaders draw.
2. If it has the samples, and the two draw other noise in or after the model: that noise.
3. The batches that its DataLoaders yield, and what it draws for each sample, before the model too.
   That serves streams, augmentation, diffusion, and a `get_batch` that draws its places.
4. The model's inputs, and the labels, masks and targets that its loss is computed with.

All but the first need values. Keeping those would slow down every comparison and fill its disk, so
the command runs once more when they are needed, from the same seeds.
"""

import contextlib
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from harness.checkers.gradient_noise import LEAST_REPEAT_TOLERANCE, StepPair, random_draws
from harness.checkers.handed_over import read_the_same_sequences
from harness.checkers.sample_order import (
    EVERYTHING,
    Share,
    baselines_indices,
    commands_indices,
    indices_to_draw,
    swaps_between,
)
from harness.events.recording import Recording, read_events
from harness.events.records import StepBegan
from harness.events.samples import match_samples
from harness.events.steps import Step
from harness.events.tensors import TensorStore
from harness.judge.tensors import Gap
from harness.judge.verdict import CannotJudge
from harness.scripts.dealing import Dealer, has_the_samples, micro_batches_of
from harness.scripts.folder import Plan, RunFolder
from harness.scripts.given_samples import GivenSamples
from harness.scripts.launching import Launcher

NOISE = frozenset({"noise"})
BATCHES = frozenset({"batch", "early noise", "noise"})
TENSORS = frozenset({"tensor", "noise"})
_NAMES = {NOISE: "noise", BATCHES: "batches and random draws", TENSORS: "inputs and targets"}


class Way(NamedTuple):
    """How a baseline is given the samples."""

    indices: bool = False
    kinds: frozenset[str] = frozenset()  # of the tensors that are replaced
    share: Share = EVERYTHING


class KeptSamples:
    """The values of the command's samples and noise. One run serves all of its baselines."""

    def __init__(self, line: str, command_folder: RunFolder, launcher: Launcher) -> None:
        self._line, self._command_folder, self._launcher = line, command_folder, launcher
        self.dealer: Dealer | None = None
        self._folder: RunFolder | None = None
        self._was_tried = False
        self._tables = 0

    def keep(self, command: Recording, baselines_plan: Plan) -> None:
        """If they cannot be kept, there is no `dealer`, and the verdict has a note on why."""
        if self._was_tried:
            return
        self._was_tried = True
        try:
            self.dealer, self._folder = self._keep_values(command, baselines_plan)
        except CannotJudge as error:
            why = str(error).partition("\n")[0]
            self._launcher.notes.append(f"the command's samples could not be kept: {why}")

    def write(self, table: GivenSamples) -> str:
        assert self._folder is not None
        self._tables += 1
        return table.write_to(self._folder, f"samples-{self._tables}")

    def _keep_values(self, command: Recording, baselines_plan: Plan) -> tuple[Dealer, RunFolder]:
        # As a baseline, it keeps no weights and replays no update.
        plan = replace(
            self._command_folder.plan(),
            is_baseline=True,
            keeps_samples=True,
            seeds=baselines_plan.seeds,
        )
        folder = self._launcher.run(
            self._line, plan, "the command", " again, to keep its samples", fresh=True
        )
        events = [event for event in read_events(folder.log) if isinstance(event, StepBegan)]
        again = {(event.step, event.rank): event for event in events}
        for step in command.steps:
            if not all(
                _is_repeated(began, again.get((began.step, rank)), step.eps)
                for rank, began in step.began.items()
            ):
                raise CannotJudge(
                    f"a second run has other samples or noise at step {step.number}. Give each "
                    "generator a seed, and turn torch.compile off if the model draws noise"
                )
        return Dealer(events, TensorStore(folder.tensors)), folder


class HandOver:
    """To one baseline."""

    def __init__(self, kept: KeptSamples) -> None:
        self._kept = kept
        self._failed: set[tuple[frozenset[str], bool]] = set()  # kinds, and whether it was resized

    def attempts(
        self,
        command: Recording,
        own_run: Recording,
        plan: Plan,
        share: Share,
        record: Callable[[Plan, str], Recording],
    ) -> Iterator[tuple[Way, Plan, Recording]]:
        """The runs that have come closer to the command's samples and noise than the one before.

        `own_run` is the baseline's on its own samples, and `record` runs it again.
        """
        way, run, steps = Way(share=share), own_run, command.steps[: plan.steps]
        swaps = swaps_between(steps[0], run.steps[0], share)
        indices_differ = share.may_resize or commands_indices(swaps) != baselines_indices(swaps)
        if swaps and indices_differ and not _has_the_share(steps, run, share):
            way = way._replace(indices=True)
            given = self.plan_for(way, steps, own_run, plan)
            run = record(given, " in the command's order")
            yield way, given, run
        has_the_share = _has_the_share(steps, run, share)
        if has_the_share and not any(map(_draws_other_noise, steps, run.steps)):
            return
        if not _could_be_dealt(steps[0], run.steps[0], share):
            return
        if not share.may_resize and _gradients_agree(command, run, up_to_a_factor=has_the_share):
            return
        is_cut_otherwise = not has_the_share and read_the_same_sequences(command, run)
        if is_cut_otherwise and (way.indices or not share.may_resize) and share.rank is None:
            return
        self._kept.keep(command, plan)
        dealer = self._kept.dealer
        for kinds in _kinds_to_try(dealer, steps, run, has_the_share) if dealer else ():
            attempt = way._replace(kinds=kinds)
            given = self.plan_for(attempt, steps, run if kinds == NOISE else own_run, plan)
            if not given.given_samples or (kinds, share.may_resize) in self._failed:
                continue
            # A script may fail on a batch of another shape than it has drawn.
            with contextlib.suppress(CannotJudge):
                new_run = record(given, f" with the command's {_NAMES[kinds]}")
                if _has_worked(steps, new_run, attempt):
                    yield attempt, given, new_run
                    return
                delete_tensors(new_run)
            self._failed.add((kinds, share.may_resize))

    def run_on(
        self,
        share: Share,
        command: Recording,
        own_run: Recording,
        plan: Plan,
        record: Callable[[Plan, str], Recording],
    ) -> Recording:
        """One run on a part of the command's samples, whatever the others have been given."""
        plan = replace(plan, indices={}, given_samples="")
        runs = [run for _, _, run in self.attempts(command, own_run, plan, share, record)]
        for run in runs[:-1]:
            delete_tensors(run)
        if not _has_the_share(command.steps[: plan.steps], (runs or [own_run])[-1], share):
            raise CannotJudge(f"the baseline could not be given the samples of rank {share.rank}")
        return runs[-1] if runs else record(plan, "")

    def plan_for(self, way: Way, steps: Sequence[Step], baseline: Recording, plan: Plan) -> Plan:
        """By which the baseline, which has made this run, gets the samples of these steps."""
        plan = replace(plan, indices={}, given_samples="")
        if way.indices:
            pairs = zip(steps, baseline.steps, strict=False)
            swaps = {other.number: swaps_between(step, other, way.share) for step, other in pairs}
            plan = replace(plan, indices=indices_to_draw(swaps, baseline))
        if not way.kinds:
            return plan
        dealer = self._kept.dealer
        assert dealer is not None
        table = GivenSamples(
            kinds=way.kinds,
            batches=dealer.batches(steps, baseline, way.share) if "batch" in way.kinds else {},
            micro_batches=dealer.micro_batches(steps, baseline, way.share, way.kinds == NOISE),
        )
        if not table.batches and not any(table.micro_batches.values()):
            return plan
        return replace(plan, given_samples=self._kept.write(table))


def delete_tensors(recording: Recording) -> None:
    assert recording.store.folder is not None
    shutil.rmtree(recording.store.folder, ignore_errors=True)


def _has_the_share(steps: Sequence[Step], run: Recording, share: Share) -> bool:
    """Where both read as many, only the first step counts. A later difference is a finding."""
    pairs = zip(steps if share.may_resize else steps[:1], run.steps, strict=False)
    return all(has_the_samples(step, other, share, in_order=False) for step, other in pairs)


def _kinds_to_try(
    dealer: Dealer, steps: Sequence[Step], run: Recording, has_the_share: bool
) -> Iterator[frozenset[str]]:
    first = run.steps[0]
    if has_the_share:
        yield NOISE
    has_batches, has_draws = dealer.has_kept("batch"), dealer.has_kept("early noise")
    if has_batches or has_draws:
        yield BATCHES
    # If the two make other inputs of the same batches, and draw nothing, that may be the fault.
    is_one_by_one = _reads_batches_one_by_one(steps[0]) and _reads_batches_one_by_one(first)
    if is_one_by_one and not has_draws and dealer.batches(steps[:1], run, EVERYTHING):
        return
    # How its context-parallel ranks would cut the inputs is not known.
    if all(len(first.readers(rank)) <= 1 for rank in first.data_ranks):
        yield TENSORS


def _is_repeated(began: StepBegan, again: StepBegan | None, eps: float) -> bool:
    """What depends on the weights is compared only at first, as rounding adds up on a GPU."""
    if again is None or len(began.passes) != len(again.passes):
        return False
    for ours, theirs in zip(began.passes, again.passes, strict=True):
        if ours.random_state != theirs.random_state:
            return False
        if ours.takes_activations or not (ours.samples and theirs.samples):
            continue
        if not match_samples([ours.samples], [theirs.samples]).is_same:
            return False
    losses = zip(began.losses, again.losses, strict=False) if began.step == 1 else ()
    return all(math.isclose(a, b, rel_tol=max(eps, 1e-4)) for a, b in losses if math.isfinite(a))


def _draws_other_noise(step: Step, other: Step) -> bool:
    return not random_draws(step) <= random_draws(other)


def _gradients_agree(command: Recording, baseline: Recording, up_to_a_factor: bool) -> bool:
    """Then the samples only look different, or what is drawn has no effect."""
    for step, other in zip(command.steps, baseline.steps, strict=False):
        if step.skipping_ranks or other.skipping_ranks:
            continue
        pair = StepPair(step, other)
        error = pair.error
        if up_to_a_factor and pair.gaps:
            error = Gap.total(pair.gaps.values()).fit().rest
        if not error <= max(2 * step.eps, LEAST_REPEAT_TOLERANCE) * pair.size:
            return False
    return True


def _could_be_dealt(step: Step, other: Step, share: Share) -> bool:
    """A baseline that reads another number of samples is set up wrongly, and is left so."""
    ours = [micro_batch.samples.shape for micro_batch in micro_batches_of(step, share)]
    theirs = [micro_batch.samples.shape for micro_batch in micro_batches_of(other)]
    if not ours or not theirs:
        return False
    has_as_many_rows = sum(shape[0] for shape in ours) == sum(shape[0] for shape in theirs)
    has_as_many_values = sum(map(math.prod, ours)) == sum(map(math.prod, theirs))
    return share.may_resize or has_as_many_rows or has_as_many_values


def _reads_batches_one_by_one(step: Step) -> bool:
    """A script that packs them, or fetches them for other ranks, does not."""
    for rank in step.data_ranks:
        passes = step.micro_batches(rank)
        yielded = [
            batch for reader in step.readers(rank)[:1] for batch in step.began[reader].batches
        ]
        if len(yielded) != len(passes) or not all(forward.batch for forward in passes):
            return False
    return True


def _has_worked(steps: Sequence[Step], run: Recording, way: Way) -> bool:
    """In the first step, and in all others in which the two read as many samples."""
    if not run.handed_over.kinds:
        return False
    # Noise that was dealt out in turns fits only if the samples are in that order.
    in_order = way.kinds != NOISE and bool(run.handed_over.kinds & {"noise", "early noise"})
    for step, other in zip(steps, run.steps, strict=False):
        if not has_the_samples(step, other, way.share, in_order):
            match = step.match(other)
            is_dealt = way.kinds != NOISE and (way.share.may_resize or match.ours == match.theirs)
            if other.number == 1 or is_dealt:
                return False
    return True
