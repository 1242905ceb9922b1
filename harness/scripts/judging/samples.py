"""Whether a command and its baseline read the same samples in a step, and if not, how not."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import torch

from harness.scripts.recording import Recording, Step
from harness.scripts.records import Pass, Samples

# Of a row that was computed, and not only read.
LEAST_TOLERANCE = 1e-5


class Match(NamedTuple):
    ours: int
    theirs: int
    shared: int

    @property
    def is_seen(self) -> bool:
        return bool(self.ours and self.theirs)

    @property
    def is_same(self) -> bool:
        return 0 < self.shared == self.ours == self.theirs


def match_of(step: Step, other: Step) -> Match:
    """A pass whose gradient was cleared may have been a trial, or a micro-batch that got lost."""
    theirs = _samples(other.all_passes())
    matches = [
        match_samples(_samples(step.all_passes(cleared)), theirs) for cleared in (False, True)
    ]
    return matches[1] if matches[1].is_same else matches[0]


def _samples(passes: Sequence[tuple[int, Pass]]) -> list[Samples]:
    return [each.samples for _, each in passes if each.samples]


def match_samples(ours: Sequence[Samples], theirs: Sequence[Samples]) -> Match:
    counts = [sum(len(each.keys) or 1 for each in side) for side in (ours, theirs)]
    # Where the rows are no samples, as in a packed batch or one with time first.
    if ours and sum(each.bag for each in ours) % 2**64 == sum(e.bag for e in theirs) % 2**64:
        return Match(counts[0], counts[0], counts[0])
    keys = [[row for each in side for row in each.keys] for side in (ours, theirs)]
    points = [[each.points for each in side if each.points is not None] for side in (ours, theirs)]
    if all(points) and len(keys[0]) * len(keys[1]) <= 2**24:
        tolerance = max(LEAST_TOLERANCE, *(2 * each.eps for each in (*ours, *theirs)))
        first, second = map(torch.cat, points)
        gaps = torch.cdist(first, second, compute_mode="donot_use_mm_for_euclid_dist")
        near = gaps <= tolerance * first.norm(dim=1, keepdim=True)
        candidates = [row.nonzero().flatten().tolist() for row in near]
    else:
        holders = collections.defaultdict(list)
        for index, row in enumerate(keys[1]):
            for key in row:
                holders[key].append(index)
        candidates = [[index for key in row for index in holders[key]] for row in keys[0]]
    return Match(counts[0], counts[1], _paired(candidates))


def _paired(candidates: list[list[int]]) -> int:
    taken: set[int] = set()
    for own in sorted(candidates, key=lambda own: len(set(own))):
        counts = collections.Counter(index for index in own if index not in taken)
        taken.update(index for index, _ in counts.most_common(1))
    return len(taken)


def evens_out_ranks(step: Step, match: Match) -> bool:
    """At the end of an epoch, a sampler repeats or drops samples to give each rank as many."""
    passes = [each for _, each in step.all_passes()]
    if len(step.replicas) == 1 or not any(each.draw and each.draw.ends_epoch for each in passes):
        return False
    one_round = len(step.replicas) * max(len(each.samples.keys) for each in passes if each.samples)
    repeats = match.shared == match.theirs and match.ours - match.theirs < one_round
    return repeats or (
        match.shared == match.ours and match.theirs - match.ours < len(step.replicas)
    )


def are_grouped_alike(step: Step, other: Step) -> bool:
    """Whether batch norm takes its statistics over the same samples in both."""
    ours, theirs = _batches(step), _batches(other)
    return len(ours) == len(theirs) and all(
        any(match_samples(a, b).is_same for b in theirs) for a in ours
    )


def _batches(step: Step) -> list[list[Samples]]:
    passes = step.all_passes()
    is_synced = all(each.batch_norm == "synced" for _, each in passes)
    size = len(step.replicas) if is_synced else 1
    return [_samples(passes[start : start + size]) for start in range(0, len(passes), size)]


def advice_to_split_alike(step: Step, other: Step) -> str:
    """None if the baseline has the command's ranks and micro-batches already."""
    ours, theirs = ([len(s.passes(rank)) for rank in s.replicas] for s in (step, other))
    if ours == theirs:
        return ""
    if len(ours) == len(theirs):
        return "give the baseline the same micro-batches as the command"
    if len(ours) == 1:
        return "run the baseline in one process, with the command's micro-batches"
    return "use plain DDP with the same ranks and micro-batches as the baseline"


def set_up_advice(match: Match, step: Step, other: Step) -> str:
    """For samples that never were the same."""
    if match.ours != match.theirs:
        return (
            f"at step {step.number} the command reads {match.ours} samples, and the baseline "
            f"{match.theirs}: give both the same number in a step"
        )
    advice = advice_to_split_alike(step, other) or "have both read the same data in the same order"
    return (
        f"at step {step.number} the command and the baseline read other samples, and no "
        f"DataLoader's indices could make them the same: {advice}"
    )


def why_repeated(step: Step, earlier: Step) -> str:
    """The end of a cause, for a step that reads an earlier one's samples."""
    if step.resumes:
        return "the place in the data is not restored"
    now, then = (next((p.draw for _, p in s.all_passes() if p.draw), None) for s in (step, earlier))
    if now is None or then is None:
        return "the baseline does not"
    if now.epoch == then.epoch:
        return "its DataLoader gives them twice in one epoch"
    if now.sampler_epoch is not None and now.sampler_epoch == then.sampler_epoch:
        return "each epoch has the same order, as the sampler's set_epoch is never called"
    return "each epoch has the same order, and the baseline's have not"


def samples_cause(step: Step, match: Match, run: Recording, baseline: Recording) -> str:
    when = " after the resume" * step.resumes
    if match.shared == match.ours:
        return (
            f"it drops {match.theirs - match.ours} of the baseline's {match.theirs} samples{when}"
        )
    for earlier in run.steps[: step.number - 1]:
        if match_of(step, earlier).is_same:
            why = why_repeated(step, earlier)
            return f"it reads the samples of step {earlier.number} again{when}: {why}"
    for later in baseline.steps[step.number :]:
        if match_of(step, later).is_same:
            return f"it skips ahead to the samples of the baseline's step {later.number}{when}"
    others = f"{match.ours - match.shared} of its {match.ours} samples are not the baseline's"
    return f"{others}{when}: the order was the same until here"
