"""Names what is wrong with a script's gradient. It decides nothing."""

import collections
import itertools
import math
import statistics
from collections.abc import Iterator, Mapping

from harness.causes import Cause
from harness.causes import gradients as general
from harness.causes import scripts as causes
from harness.causes.layouts import clip_alone_over, clipping_skips
from harness.checkers.base import Located
from harness.checkers.first_module import (
    IN_CLIPPING,
    FirstModule,
    first_module,
    in_running_order,
    last_to_differ,
)
from harness.checkers.gradient_errors import GradientErrors, is_near
from harness.checkers.gradient_noise import Calibration, StepPair, random_draws
from harness.checkers.layout_causes import LayoutCauses, equal_counts, of_unequal_replicas
from harness.checkers.replicas import compare_gradients, failing_tensors
from harness.events import sketch
from harness.events.recording import Recording
from harness.events.steps import Sharded, Step
from harness.judge.bias import BiasTests
from harness.judge.diagnosis import UNEXPLAINED, Evidence, gradient_cause
from harness.judge.tensors import Gap, distance, norm
from harness.judge.verdict import shortlist

ELEMENTS_EXAMINED = 2**21
LEAST_LOSS_SCALE = 64
# Of the error to how uneven the batches are: its most, and how far it may vary over the steps.
LARGEST_WEIGHTING_RATIO, WEIGHTING_RATIO_SPREAD = 3, 4
# `explain_factor` has more to say of these, as it knows the script's ranks and micro-batches.
_MULTIPLES = (general.constant_factor, general.summed_not_averaged, general.divided_too_often)


def explain(
    pair: StepPair, calibration: Calibration, run: Recording, baseline: Recording
) -> tuple[Cause | None, Located]:
    """The cause of a gradient that is not the baseline's on some replica, and where it begins."""
    trained = in_running_order(run.steps[0], baseline.steps[0], _with_a_gradient(pair))
    errors = GradientErrors(pair, calibration, trained)
    where = first_module(
        run.steps[0],
        baseline.steps[0],
        wrong=set(errors.wrong),
        trained=trained,
        is_first_step=pair is calibration.pairs[0],
    )
    of_the_layout = None
    if math.isfinite(pair.error) and pair.has_a_size:
        unequal = failing_tensors(compare_gradients(pair.ours))
        of_the_layout = LayoutCauses(errors, unequal, run.steps[0]).cause(where)
        if unequal and not errors.wrong and of_the_layout is None:
            # A small gradient is lost in the baseline's noise, so only its replicas tell.
            where = last_to_differ(run.steps[0], unequal)
            of_the_layout = of_unequal_replicas(pair.ours, unequal, run.steps[0])
    if of_the_layout and (
        of_the_layout.is_a(clip_alone_over) or of_the_layout.is_a(clipping_skips)
    ):
        where = FirstModule("", IN_CLIPPING)
    located = Located(pair.ours.number, where, of_the_layout)
    if not calibration.wrong(pair):  # the first replica's is right
        return None, located
    return _diagnose(pair, calibration, run, baseline, of_the_layout), located


def locate_a_bias(
    calibration: Calibration, run: Recording, baseline: Recording
) -> Iterator[Located]:
    """An error that shows only over all steps is too small for the modules' outputs to show it."""
    pairs = calibration.pairs
    if any(calibration.wrong(p) or failing_tensors(compare_gradients(p.ours)) for p in pairs):
        return
    figures = ((pair.ours.moment, figure) for pair in pairs for figure in calibration.figures(pair))
    if failures := list(BiasTests(figures).failures()):
        where = first_module(
            run.steps[0],
            baseline.steps[0],
            wrong={figure.tensor for _, figure in failures},
            trained=_with_a_gradient(pairs[0]),
            is_first_step=False,
        )
        yield Located(min(moment.step for moment, _ in failures), where)


def _with_a_gradient(pair: StepPair) -> list[str]:
    """Without the tensors whose gradient is zero, which no fault before them can spoil."""
    return [name for name, gap in pair.gaps.items() if gap.truth or gap.squared]


def _diagnose(
    pair: StepPair,
    calibration: Calibration,
    run: Recording,
    baseline: Recording,
    of_the_layout: Cause | None,
) -> Cause | None:
    """The first explanation that fits. Those that rest on more evidence are tried first."""
    if not math.isfinite(pair.error):
        return causes.non_finite_beside_the_baseline()
    wrong = calibration.wrong(pair)

    def explanations() -> Iterator[Cause]:
        yield from _structure(pair, wrong)
        if of_the_layout:
            yield of_the_layout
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
    if 0 < count < usual and is_near(factor, count / usual):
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
    elif is_near(unclipped, 1):
        yield causes.clipped_otherwise(fit.factor, is_clipped=our_clip != 1)
    elif pair.ours.clip_factors:
        yield causes.multiple_before_clipping(explain_factor(unclipped, pair))
    else:  # the command may clip in a way that was not seen
        yield explain_factor(fit.factor, pair)


def explain_factor(factor: float, pair: StepPair) -> Cause:
    candidates = {"baseline ranks": float(len(pair.theirs.data_ranks))}
    power_of_two = 2.0 ** round(math.log2(factor)) if factor > 0 else 1.0
    if power_of_two >= LEAST_LOSS_SCALE:
        candidates["loss scale"] = power_of_two
    elif power_of_two <= 1 / LEAST_LOSS_SCALE:
        candidates["1/loss scale"] = power_of_two
    others = (key for key, value in candidates.items() if value != 1 and is_near(factor, value))
    return causes.multiple_of_the_baseline(factor, (*equal_counts(factor, pair.ours), *others))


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
