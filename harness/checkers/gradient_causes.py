"""Names what is wrong with a script's gradient. It decides nothing."""

import collections
import itertools
import math
import statistics
from collections.abc import Iterator, Mapping

from harness.causes import Cause
from harness.causes import gradients as general
from harness.causes import scripts as causes
from harness.checkers.gradient_noise import Calibration, StepPair, random_draws
from harness.events import sketch
from harness.events.recording import Recording
from harness.events.steps import Sharded, Step
from harness.judge.diagnosis import UNEXPLAINED, Evidence, gradient_cause
from harness.judge.tensors import Gap, distance, norm
from harness.judge.verdict import shortlist

ELEMENTS_EXAMINED = 2**21
LEAST_LOSS_SCALE = 64
# Of the error to how uneven the batches are: its most, and how far it may vary over the steps.
LARGEST_WEIGHTING_RATIO, WEIGHTING_RATIO_SPREAD = 3, 4
# `explain_factor` has more to say of these, as it knows the script's ranks and micro-batches.
_MULTIPLES = (general.constant_factor, general.summed_not_averaged, general.divided_too_often)


def diagnose(
    pair: StepPair, calibration: Calibration, run: Recording, baseline: Recording
) -> Cause | None:
    """The first explanation that fits. Those that rest on more evidence are tried first."""
    if not math.isfinite(pair.error):
        return causes.non_finite_beside_the_baseline()
    wrong = calibration.wrong(pair)

    def explanations() -> Iterator[Cause]:
        yield from _structure(pair, wrong)
        yield from _clipping_by_rank(pair.ours)
        yield from _short_step(pair, wrong, run.steps[0])
        yield from _multiple(pair, wrong)
        yield from _buffers(run.steps[0], baseline.steps[0], calibration.eps)
        pattern = _pattern_in_the_elements(pair, wrong, run, calibration.eps)
        if pattern and not pattern.is_a(general.lower_precision):
            yield pattern
        if random_draws(pair.theirs) and not random_draws(pair.ours):
            yield causes.only_the_baseline_draws()
        yield from _uneven_batches(pair.ours, calibration)
        if pattern:  # last, since any small error looks like rounding
            yield pattern

    return next(explanations(), None)


def _structure(pair: StepPair, wrong: Mapping[str, float]) -> Iterator[Cause]:
    step, our_names = pair.ours, pair.ours.first_names
    for name, first in pair.theirs.first_names.items():
        if name in our_names and first in our_names and our_names[name] != our_names[first]:
            yield causes.untied(name, first)
    if not any(pair.sketches(name)[0].any() for name in wrong):
        if any(name in step.groups for name in wrong):
            yield causes.get_no_gradient()
        else:
            yield causes.trained_only_by_the_baseline()
    if all(pair.names[name] not in pair.theirs.groups for name in wrong):
        yield causes.trained_only_by_the_command()
    kept = len(step.micro_batches(step.data_ranks[0]))
    computed = len(step.micro_batches(step.data_ranks[0], cleared_too=True))
    if kept < computed and len(pair.theirs.samples(cleared_too=True)) == len(pair.theirs.samples()):
        yield causes.cleared_between_micro_batches(kept, computed)


def _clipping_by_rank(step: Step) -> Iterator[Cause]:
    factors = step.clip_factors.values()
    if factors and min(factors) < 0.98 * max(factors):
        yield causes.ranks_clip_alone(min(factors), max(factors))


def _micro_batches_in(step: Step) -> int:
    return len(step.micro_batches(step.data_ranks[0]))


def _short_step(pair: StepPair, wrong: Mapping[str, float], first_step: Step) -> Iterator[Cause]:
    usual, count = _micro_batches_in(first_step), _micro_batches_in(pair.ours)
    factor = Gap.total(pair.gaps[name] for name in wrong).fit().factor
    if 0 < count < usual and _is_near(factor, count / usual):
        yield causes.short_step(factor, count, usual)


def _multiple(pair: StepPair, wrong: Mapping[str, float]) -> Iterator[Cause]:
    gap = Gap.total(pair.gaps[name] for name in wrong)
    fit, our_norm = gap.fit(), gap.distance(of_value=1, of_truth=0)
    if not fit.rest < UNEXPLAINED * min(math.sqrt(gap.squared), our_norm):
        return
    our_clip = statistics.mean(pair.ours.clip_factors.values() or [1.0])
    their_clip = statistics.mean(pair.theirs.clip_factors.values() or [1.0])
    unclipped = fit.factor * their_clip / our_clip
    if min(our_clip, their_clip) == 1:
        yield explain_factor(fit.factor, pair)
    elif _is_near(unclipped, 1):
        yield causes.clipped_otherwise(fit.factor, is_clipped=our_clip != 1)
    elif pair.ours.clip_factors:
        yield causes.multiple_before_clipping(explain_factor(unclipped, pair))
    else:  # the command may clip in a way that was not seen
        yield explain_factor(fit.factor, pair)


def explain_factor(factor: float, pair: StepPair) -> Cause:
    ranks, micro_batches = len(pair.ours.data_ranks), _micro_batches_in(pair.ours) or 1
    counts = {"accumulation": micro_batches, "ranks": ranks}
    if ranks > 1 and micro_batches > 1:
        counts["both"] = ranks * micro_batches
    candidates: dict[str, float] = {}
    for key, count in counts.items():
        candidates |= {key: count, f"1/{key}": 1 / count}
    candidates["baseline ranks"] = len(pair.theirs.data_ranks)
    power_of_two = 2.0 ** round(math.log2(factor)) if factor > 0 else 1.0
    if power_of_two >= LEAST_LOSS_SCALE:
        candidates["loss scale"] = power_of_two
    elif power_of_two <= 1 / LEAST_LOSS_SCALE:
        candidates["1/loss scale"] = power_of_two
    equals = (key for key, value in candidates.items() if value != 1 and _is_near(factor, value))
    return causes.multiple_of_the_baseline(factor, tuple(equals))


def _is_near(factor: float, value: float) -> bool:
    return abs(factor / value - 1) < 0.02


def _pattern_in_the_elements(
    pair: StepPair, wrong: Mapping[str, float], run: Recording, eps: float
) -> Cause | None:
    """The diagnosis of `check`, on the worst tensors. Sketches serve, as they are linear."""
    used, truth, elements = {}, {}, 0
    for name in wrong:
        ours, theirs = pair.sketches(name)
        if elements + ours.numel() <= ELEMENTS_EXAMINED:
            used[name], truth[name] = ours.double(), theirs.double()
            elements += ours.numel()
    if not used:
        return None
    earlier = [step for step in run.taken if step.number < pair.ours.number]
    last = {name: earlier[-1].gradient(name) for name in used} if earlier else {}
    previous = {name: gradient.sketch for name, gradient in last.items() if gradient}
    evidence = Evidence(
        used=used,
        bounds=wrong,
        truth=truth,
        clip_factor=1.0,
        previous_truth=previous if len(previous) == len(used) else {},
        decay={},
        shares={},
        magnitudes={name: math.sqrt(gap.truth) for name, gap in pair.gaps.items()},
        eps=eps,
    )
    cause = gradient_cause(evidence)
    if cause is None or any(map(cause.is_a, _MULTIPLES)):
        return None
    return _in_the_tensor(cause, pair) if cause.is_a(general.shard_boundary) else cause


def _in_the_tensor(boundary: Cause, pair: StepPair) -> Cause:
    """Turns positions in a sketch into the elements behind them."""
    details = dict(boundary.details)
    elements = int(pair.gaps[details["tensor"]].elements)
    if sketch.is_its_own_sketch([elements]):
        return boundary
    positions = details["positions"] or (details["first"], details["last"])
    first, last = sketch.elements_behind(min(positions), max(positions), elements)
    return causes.wrong_within(details["tensor"], elements, first, last)


def _buffers(step: Step, other: Step, eps: float) -> Iterator[Cause]:
    ours = Sharded([(0, step.first.buffers)], step.store)
    theirs = Sharded([(0, other.first.buffers)], other.store)
    differing = tuple(
        name
        for name in ours
        if name in theirs and "running_" not in name and "num_batches" not in name
        if not ours.equals(theirs, name)
        if not distance(ours.whole(name), theirs.whole(name)) <= eps * norm(theirs.whole(name))
    )
    if differing:
        yield causes.other_buffers(shortlist(differing))


def _uneven_batches(step: Step, calibration: Calibration) -> Iterator[Cause]:
    """Only if, from step to step, the error goes with how uneven the micro-batches are.

    Or the ranks, since a trainer may weight the micro-batches of each rank rightly.
    """
    wrong_pairs = [
        pair
        for pair in calibration.pairs
        if pair.size > 0 and pair.match.is_same and calibration.wrong(pair)
    ]
    for unit, by_rank in itertools.product(("tokens", "samples"), (False, True)):
        sizes = _batch_sizes(step, unit, by_rank)
        if len(set(sizes)) < 2:
            continue
        ratios = []
        for pair in wrong_pairs:
            counts = _batch_sizes(pair.ours, unit, by_rank)
            unevenness = statistics.pstdev(counts) / statistics.mean(counts) if any(counts) else 0
            ratios.append(pair.error / pair.size / unevenness if unevenness else math.inf)
        # Micro-batches that point apart give a ratio of about 1, and ones that are alike less.
        most = min(LARGEST_WEIGHTING_RATIO, WEIGHTING_RATIO_SPREAD * min(ratios, default=0))
        if ratios and max(ratios) <= most:
            yield causes.uneven_batches(unit, by_rank, least=min(sizes), most=max(sizes))


def _batch_sizes(step: Step, unit: str, by_rank: bool) -> list[int]:
    sizes: collections.Counter[int] = collections.Counter()
    for index, (rank, forward) in enumerate(step.all_micro_batches()):
        assert forward.samples is not None
        size = forward.samples.tokens if unit == "tokens" else len(forward.samples.digests)
        if size is not None:
            sizes[rank if by_rank else index] += size
    return list(sizes.values())
