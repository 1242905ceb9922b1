"""Names what is wrong with a script's gradient, in its author's terms. It decides nothing."""

import collections
import itertools
import math
import statistics
from collections.abc import Iterator, Mapping

from harness.judge.diagnosis import UNEXPLAINED, Evidence, gradient_cause
from harness.judge.tensors import Gap, distance, norm
from harness.judge.verdict import shortlist
from harness.scripts.judging.gradients import Gradients, StepGradients, clip_factors
from harness.scripts.judging.samples import match_of
from harness.scripts.recording import Recording, Spread, Step

ELEMENTS_EXAMINED = 2**21
LEAST_LOSS_SCALE = 64
LARGEST_WEIGHTING_RATIO = 3
RATIO_SPREAD = 4


def cause_of(
    own: StepGradients,
    wrong: Mapping[str, float],
    run: Recording,
    baseline: Recording,
    gradients: Gradients,
) -> str:
    eps = gradients.eps
    if not math.isfinite(own.error):
        return "an inf or a NaN reached the optimizer, and not the baseline's"
    patterns = list(_by_elements(own, wrong, run, eps))
    causes = (
        *_structure(own, wrong),
        *_clipping(own.step),
        *_short_step(own, wrong, run),
        *_multiple(own, wrong),
        *_buffers(run.steps[0], baseline.steps[0], eps),
        *(cause for cause in patterns if "precision" not in cause),
        *_noise_in_the_baseline(own),
        *_uneven_batches(own, gradients),
        *patterns,  # any small error looks like rounding
    )
    return next(iter(causes), "")


def _structure(own: StepGradients, wrong: Mapping[str, float]) -> Iterator[str]:
    step, ours, theirs = own.step, own.step.opening.first_names, own.other.opening.first_names
    for name, first in theirs.items():
        if name in ours and first in ours and ours[name] != ours[first]:
            yield f"{name} is tied to {first} in the baseline, and not in the command"
    if not any(own.pair(name)[0].any() for name in wrong):
        is_held = any(name in step.stepped for name in wrong)
        yield (
            "they get no gradient"
            if is_held
            else "the baseline trains them, and the command does not"
        )
    if all(own.names[name] not in own.other.stepped for name in wrong):
        yield "the command trains them, and the baseline does not"
    rank = step.replicas[0]
    kept, computed = len(step.passes(rank)), len(step.passes(rank, cleared_too=True))
    if kept < computed and len(own.other.all_passes(True)) == len(own.other.all_passes()):
        yield f"only {kept} of {computed} micro-batches count: zero_grad ran between them"


def _clipping(step: Step) -> Iterator[str]:
    if (factors := clip_factors(step)) and min(factors) < 0.98 * max(factors):
        yield (
            f"the ranks clip by factors from {min(factors):.3g} to {max(factors):.3g}: "
            "each by the norm of its own shard or its own batch"
        )


def _short_step(own: StepGradients, wrong: Mapping[str, float], run: Recording) -> Iterator[str]:
    usual, count = (len(step.passes(step.replicas[0])) for step in (run.steps[0], own.step))
    factor = Gap.total(own.gaps[name] for name in wrong).fit().factor
    if 0 < count < usual and _is_near(factor, count / usual):
        yield (
            f"{_times(factor)}: this step has {count} of the usual {usual} micro-batches, "
            "and is divided as if it had them all"
        )


def _multiple(own: StepGradients, wrong: Mapping[str, float]) -> Iterator[str]:
    gap = Gap.total(own.gaps[name] for name in wrong)
    fit = gap.fit()
    if not fit.rest < UNEXPLAINED * min(math.sqrt(gap.squared), gap.distance(1, 0)):
        return
    ours, theirs = (statistics.mean(clip_factors(s) or [1.0]) for s in (own.step, own.other))
    unclipped = fit.factor * theirs / ours
    if min(ours, theirs) == 1 or not (clip_factors(own.step) or _is_near(unclipped, 1)):
        yield multiple_cause(fit.factor, own)
    elif _is_near(unclipped, 1):
        how = "it is not clipped" if ours == 1 else "it is clipped by another norm or threshold"
        yield f"{_times(fit.factor)}: {how}"
    else:
        yield f"before clipping, {multiple_cause(unclipped, own)}"


def multiple_cause(factor: float, own: StepGradients) -> str:
    ranks, micro_batches = len(own.step.replicas), len(own.step.passes(own.step.replicas[0])) or 1
    reasons = [
        (micro_batches, "not divided by the accumulation steps"),
        (1 / micro_batches, "divided twice by the accumulation steps"),
        (ranks, "summed over the ranks, not averaged"),
        (1 / ranks, "divided twice by the number of ranks"),
    ]
    if ranks > 1 < micro_batches:
        reasons += [
            (ranks * micro_batches, "summed over the ranks and the accumulation steps"),
            (1 / ranks / micro_batches, "divided twice by the ranks and the accumulation steps"),
        ]
    fitting = [words for value, words in reasons if value != 1 and _is_near(factor, value)]
    if len(own.other.replicas) > 1 and _is_near(factor, len(own.other.replicas)):
        fitting.append("the baseline divides by its ranks once too often")
    if factor > 0 and _is_near(factor, power := 2.0 ** round(math.log2(factor))):
        fitting += ["still multiplied by the loss scale"] * (power >= LEAST_LOSS_SCALE)
        fitting += ["divided by a loss scale that was never applied"] * (
            1 / power >= LEAST_LOSS_SCALE
        )
    return f"{_times(factor)}: {', or '.join(fitting) or 'a constant factor'}"


def _times(factor: float) -> str:
    gap = min(abs(factor - 1), abs(factor))
    decimals = 1 + round(-math.log10(gap)) if 0 < gap < 0.05 else 2
    return f"{factor:.{decimals}f} times the baseline's"


def _is_near(factor: float, value: float) -> bool:
    return abs(factor / value - 1) < 0.02


def _by_elements(
    own: StepGradients, wrong: Mapping[str, float], run: Recording, eps: float
) -> Iterator[str]:
    """As `check` does it, on the worst tensors that are small enough."""
    used, truth, elements = {}, {}, 0
    for name in wrong:
        ours, theirs = own.pair(name)
        if elements + ours.numel() <= ELEMENTS_EXAMINED:
            used[name], truth[name], elements = (
                ours.double(),
                theirs.double(),
                elements + ours.numel(),
            )
    earlier = [step for step in run.taken if step.number < own.step.number]
    last = {name: earlier[-1].gradient(name) for name in used} if earlier else {}
    previous = {name: gradient for name, gradient in last.items() if gradient is not None}
    evidence = Evidence(
        used=used,
        bounds=wrong,
        truth=truth,
        clip_factor=1.0,
        previous_truth=previous if len(previous) == len(used) else {},
        decay={},
        shares={},
        magnitudes={name: math.sqrt(gap.truth) for name, gap in own.gaps.items()},
        eps=eps,
    )
    if used and (cause := gradient_cause(evidence)) and "the truth" not in str(cause):
        yield str(cause)


def _buffers(step: Step, other: Step, eps: float) -> Iterator[str]:
    ours, theirs = (Spread([(0, each.opening.buffers)], each.blobs) for each in (step, other))
    differing = tuple(
        name
        for name in ours.of
        if name in theirs and "running_" not in name and "num_batches" not in name
        if not ours.is_as_in(theirs, name)
        if not distance(ours.whole(name), theirs.whole(name)) <= eps * norm(theirs.whole(name))
    )
    if differing:
        names = shortlist(differing)
        yield f"buffers differ from the baseline's, as after a start on the meta device: {names}"


def _noise_in_the_baseline(own: StepGradients) -> Iterator[str]:
    ours, theirs = (
        any(each.random_state for opening in step.openings.values() for each in opening.passes)
        for step in (own.step, own.other)
    )
    if theirs and not ours:
        yield "the baseline's forward pass draws random numbers, and the command's does not"


def _uneven_batches(own: StepGradients, gradients: Gradients) -> Iterator[str]:
    """Only if, from step to step, the error goes with how uneven the micro-batches are.

    Or the ranks, since a trainer may weight the micro-batches of each rank rightly.
    """
    for unit, by_rank in itertools.product(("tokens", "samples"), (False, True)):
        sizes = _sizes(own.step, unit, by_rank)
        if len(set(sizes)) < 2:
            continue
        ratios = []
        for each in gradients.steps:
            if not (each.size > 0 and match_of(each.step, each.other).is_same):
                continue
            counts, error = _sizes(each.step, unit, by_rank), each.error / each.size
            unevenness = statistics.pstdev(counts) / statistics.mean(counts) if any(counts) else 0
            if gradients.wrong(each):
                ratios.append(error / unevenness if unevenness else math.inf)
        # Micro-batches that point apart give a ratio of about 1, and ones that are alike less.
        if ratios and max(ratios) <= min(LARGEST_WEIGHTING_RATIO, RATIO_SPREAD * min(ratios)):
            parts = "the ranks" if by_rank else "the ranks' micro-batches"
            yield (
                f"{parts} hold from {min(sizes)} to {max(sizes)} {unit}, "
                f"and are averaged as if they were equal, not weighted by their {unit}"
            )


def _sizes(step: Step, unit: str, by_rank: bool) -> list[int]:
    sizes: collections.Counter[int] = collections.Counter()
    for index, (rank, each) in enumerate(step.all_passes()):
        assert each.samples is not None
        size = each.samples.tokens if unit == "tokens" else len(each.samples.keys)
        if size is not None:
            sizes[rank if by_rank else index] += size
    return list(sizes.values())
