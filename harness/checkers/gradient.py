"""Each step's gradient must be the baseline's, which had the same weights.

A gradient that differs is not always the command's fault. The two may have been set up with other
samples, batch statistics or random numbers, and then the user is told what to change.
"""

import itertools
import math
from collections.abc import Iterator

from harness.causes import Cause
from harness.causes import scripts as causes
from harness.checkers import gradient_causes
from harness.checkers.base import (
    Checker,
    Compared,
    Context,
    Doubt,
    Located,
    Need,
    NotJudged,
    Required,
    Result,
)
from harness.checkers.effect import Effects
from harness.checkers.effect_causes import scales_each_shard, why_copies_differ
from harness.checkers.first_module import EVERYWHERE, IN_CLIPPING, FirstModule
from harness.checkers.gradient_noise import Calibration, StepPair, random_draws
from harness.checkers.handed_over import Completeness, read_the_same_sequences
from harness.checkers.reducing_optimizers import may_step_with_another
from harness.checkers.replicas import compare_gradients, failing_tensors, require_equal_replicas
from harness.checkers.sample_order import swaps_by_step, why_repeated
from harness.events.recording import Recording
from harness.events.records import Samples
from harness.events.samples import Match, match_samples, row_length
from harness.events.sketch import sketch_region
from harness.events.steps import Step
from harness.judge.tensors import Gap, all_finite, distance, holds
from harness.judge.trace import Figure


class Gradients(Checker):
    subject = "the gradient itself"
    events = (Step,)
    needs = (Need.RECORDING, Need.BASELINE)  # the noise is pooled over all steps

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._run, self._baseline = context.run, context.baseline.run
        unordered = context.baseline.unordered_run
        # The steps in which the baseline was given the command's samples, if it was in any.
        self._handed_over = set(swaps_by_step(self._run, unordered)) if unordered else None
        if unordered and not self._handed_over:
            self._handed_over = _steps_with_as_many_samples(self._run, self._baseline)
        self._completeness = Completeness(self._run, context.baseline)

    def finish(self) -> Iterator[Result]:
        require_equal_replicas(self._baseline)
        uses_cuda = any(process.uses_cuda for process in self._run.processes)
        on_gpus = uses_cuda and not self.context.is_emulated
        self._effects = effects = Effects(self._run, self.context.baseline)
        calibration = Calibration(self._run, self.context.baseline, on_gpus, effects.note_noise)
        calibration.calibrate()
        alike = list(itertools.takewhile(lambda p: _feeds_alike(p, calibration), calibration.pairs))
        effects.calibrate(last_step=alike[-1].ours.number if alike else 0)
        compared = {pair.ours.number for pair in calibration.pairs}
        for step in self._run.steps[: len(self._baseline.steps)]:
            if step.number not in compared:
                yield NotJudged("the gradient", "as a loss scaler skipped it", step.number)
        yield from self._judge_steps(calibration)
        yield from gradient_causes.locate_a_bias(calibration, self._run, self._baseline)
        yield from effects.results(_why_the_effect_may_differ(alike, self._completeness))

    def _judge_steps(self, calibration: Calibration) -> Iterator[Result]:
        """A wrong gradient over other samples is a fault of the samples, if they once matched.

        If they never did, the two commands were set up otherwise. But if the gradients have agreed
        all the same, the samples only look different, and the gradient is judged as usual.
        """
        samples_were_same = has_agreed = is_judged = has_doubts = False
        for pair in calibration.pairs:
            match, wrong = pair.match, calibration.wrong(pair)
            reads_others = match.is_seen and not match.is_same
            if why := self._why_left_out(pair, is_wrong=bool(wrong)):
                yield NotJudged("the gradient", why, pair.ours.number)
            elif wrong and reads_others and (samples_were_same or not has_agreed):
                is_judged = True
                if samples_were_same and pair.ours.number not in (self._handed_over or ()):
                    figure = holds("samples", "", False, self._why_other_samples(pair))
                    yield Compared(pair.ours.moment, figure, pair.ours.data_ranks)
                elif not has_doubts:
                    has_doubts = True
                    yield Doubt(self._advice_on_samples(pair))
            elif doubt := self._doubt(pair, calibration, match.is_seen or has_agreed):
                has_doubts = True
                yield Doubt(doubt)
            else:
                yield from self._compare(pair, calibration)
                has_agreed |= not wrong
                is_judged |= pair.size > 0 or bool(self._effects.names)
            samples_were_same |= match.is_same
        if not (is_judged or has_doubts):
            yield Doubt("no step had a gradient that could be compared")

    def _advice_on_samples(self, pair: StepPair) -> str:
        has_as_many = _values_read(pair.ours) == _values_read(pair.theirs)
        if has_as_many and read_the_same_sequences(self._run, self._baseline):
            return (
                f"at step {pair.ours.number} the command's sequences begin as the baseline's do, "
                "and go on otherwise: look at how each cuts, pads and splits them over its ranks"
            )
        return _advice_on_samples(pair)

    def _doubt(self, pair: StepPair, calibration: Calibration, samples_are_known: bool) -> str:
        """Why a gradient that is wrong, or its norm before clipping, may be no fault."""
        if calibration.wrong(pair):
            has_the_noise = self._completeness.has_the_noise
            doubt = _why_it_must_differ(pair, samples_are_known, has_the_noise)
            return doubt or self._completeness.doubt(pair)
        norm = calibration.norm_figure(pair)
        if norm and norm.fit and not norm.passes:
            return self._completeness.doubt(pair, factor=norm.fit.factor)
        return ""

    def _compare(self, pair: StepPair, calibration: Calibration) -> Iterator[Result]:
        step, wrong = pair.ours, calibration.wrong(pair)
        cause, names = None, list(pair.names)
        if wrong or failing_tensors(compare_gradients(step)):
            cause, located = gradient_causes.explain(pair, calibration, self._run, self._baseline)
            if scaled := scales_each_shard(step, pair.sketches, pair.names):
                cause, located = scaled, Located(step.number, FirstModule("", IN_CLIPPING))
            cause = cause or why_copies_differ(step, wrong)
            yield located
        for figure in calibration.figures(pair):
            if not figure.passes and self._is_not_what_it_steps_with(figure, step):
                why = "as its step is right, and the mean of the ranks' is not what it steps with"
                yield NotJudged("the gradient that the script's own optimizer is given", why)
                names.remove(figure.tensor)
                continue
            ranks = [] if figure.passes else _wrong_ranks(pair, figure.tensor, figure.bound)
            yield Compared(step.moment, figure._replace(cause=cause), ranks)
        yield Required("gradient", names)
        if not wrong and (norm := calibration.norm_figure(pair)) and norm.fit:
            cause = causes.other_norm(gradient_causes.explain_factor(norm.fit.factor, pair))
            yield Compared(step.moment, norm._replace(cause=cause))
            if not norm.passes and not failing_tensors(compare_gradients(step)):
                yield Located(step.number, FirstModule("", EVERYWHERE))

    def _is_not_what_it_steps_with(self, figure: Figure, step: Step) -> bool:
        """As after a reduce-scatter in place, which leaves the other ranks' shards unreduced."""
        if not (may_step_with_another(step, figure.tensor) and figure.fit and figure.fit.truth):
            return False
        return self._effects.vouches_for(figure.tensor, figure.fit.rest / figure.fit.truth)

    def _why_left_out(self, pair: StepPair, is_wrong: bool) -> str:
        if not math.isfinite(pair.size):
            weights = pair.ours.before
            if all_finite(weights.whole(name) for name in weights):
                return "as the baseline's is not finite at the command's weights"
            return "as the command's weights hold an inf or a NaN: were all initialised?"
        if not pair.would_show_a_missing_gradient:
            return "as rounding moves it so far that a missing one would pass"
        if is_wrong and pair.theirs.changed:
            return "as the baseline could not be given the command's weights"
        match = pair.match
        if self._handed_over is not None and pair.ours.number not in self._handed_over:
            match = match._replace(shared=min(match.ours, match.theirs))  # only counts can tell
        if is_wrong and not pair.match.is_same and _evens_out_ranks(pair.ours, match):
            return "as the sampler evens out the ranks' last batches"
        return ""

    def _why_other_samples(self, pair: StepPair) -> Cause:
        step, match = pair.ours, pair.match
        if self._handed_over is not None:
            return causes.other_sample_count(match.ours, match.theirs)
        if match.shared == match.ours:
            return causes.samples_dropped(match.theirs - match.ours, match.theirs, step.resumes)
        for earlier in self._run.steps[: step.number - 1]:
            if step.match(earlier).is_same:
                why = why_repeated(step, earlier)
                return causes.step_read_again(earlier.number, why, after_resume=step.resumes)
        for later in self._baseline.steps[step.number :]:
            if step.match(later).is_same:
                return causes.skips_ahead(later.number, after_resume=step.resumes)
        return causes.other_samples(match.ours - match.shared, match.ours, step.resumes)


def _feeds_alike(pair: StepPair, calibration: Calibration) -> bool:
    """Whether the two optimizers may have had the same gradient, so that their steps compare."""
    wrong = calibration.wrong(pair)
    if wrong:
        return pair.match.is_same and all(may_step_with_another(pair.ours, name) for name in wrong)
    return math.isfinite(pair.size)


def _why_the_effect_may_differ(pairs: list[StepPair], completeness: Completeness) -> str:
    """Empty if some gradient has shown that the commands are set up alike, or they look so."""
    for pair in pairs:
        if any(gap.squared < gap.truth / 100 for gap in pair.gaps.values()):
            continue
        if pair.match.is_seen and not pair.match.is_same:
            return _advice_on_samples(pair)
        doubt = _why_it_must_differ(pair, pair.match.is_seen, completeness.has_the_noise)
        if doubt := doubt or completeness.doubt(pair):
            return doubt
    return ""


def _steps_with_as_many_samples(run: Recording, baseline: Recording) -> set[int]:
    """And those in which another number need be no fault.

    A stream may end unevenly in one step, and batches that are filled up with tokens vary.
    """
    matches = [step.match(other) for step, other in zip(run.steps, baseline.steps, strict=False)]
    if len({match.theirs for match in matches}) > 1:
        return {step.number for step in run.steps}
    differs = [match.ours != match.theirs for match in matches] + [False]
    return {index + 1 for index in range(len(matches)) if not all(differs[index : index + 2])}


def _values_read(step: Step) -> int:
    return sum(math.prod(samples.shape) for samples in step.samples())


def _wrong_ranks(pair: StepPair, name: str, bound: float) -> list[int]:
    """Those whose slice has more than its share of the bound."""
    ours, theirs = pair.sketches(name)
    replicas = pair.ours.gradients.replicas.get(name, {})
    share = bound / math.sqrt(len(replicas) or 1)
    wrong = []
    for region, ranks in replicas.items():
        sums = sketch_region(region)
        if not distance(sums.of(ours), sums.of(theirs)) <= share:
            wrong += ranks
    return wrong or pair.ours.ranks


def _evens_out_ranks(step: Step, match: Match) -> bool:
    """At the end of an epoch, a sampler repeats or drops samples to give each rank as many."""
    ranks = len(step.data_ranks)
    ends_epoch = any(p.batch and p.batch.ends_epoch for _, p in step.all_micro_batches())
    if ranks == 1 or not ends_epoch:
        return False
    one_round = ranks * max(len(samples.digests) for samples in step.samples())
    repeats = match.shared == match.theirs and match.ours - match.theirs < one_round
    drops = match.shared == match.ours and match.theirs - match.ours < ranks
    return repeats or drops


def _why_it_must_differ(pair: StepPair, samples_are_known: bool, has_the_noise: bool) -> str:
    """Empty if a correct command would have the baseline's gradient."""
    if not samples_are_known:
        return "the gradients differ, but the samples were not seen, and may differ too"
    # Neither other statistics nor other noise would give an exact multiple.
    if pair.gaps and Gap.total(pair.gaps.values()).fit().rest < pair.error / 100:
        return ""
    advice = _advice_to_split_alike(pair)
    has_batch_norm = any(forward.batch_norm for _, forward in pair.ours.all_micro_batches())
    if has_batch_norm and not _normalise_over_the_same_samples(pair):
        advice = advice or "use the same kind of batch norm, on the same micro-batches, in both"
        return f"batch norm takes its statistics from other batches than in the baseline: {advice}"
    if not has_the_noise and not random_draws(pair.ours) <= random_draws(pair.theirs):
        advice = advice or "have each rank draw from the same seed as in the baseline"
        return f"the model draws random numbers, and other ones than in the baseline: {advice}"
    return ""


def _normalise_over_the_same_samples(pair: StepPair) -> bool:
    ours, theirs = _batch_norm_batches(pair.ours), _batch_norm_batches(pair.theirs)
    return len(ours) == len(theirs) and all(
        any(match_samples(batch, other).is_same for other in theirs) for batch in ours
    )


def _batch_norm_batches(step: Step) -> list[list[Samples]]:
    is_synced = all(forward.batch_norm == "synced" for _, forward in step.all_micro_batches())
    size, samples = len(step.data_ranks) if is_synced else 1, step.samples()
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def _advice_to_split_alike(pair: StepPair) -> str:
    """Empty if the baseline has the command's ranks and micro-batches already."""
    ours = [len(pair.ours.micro_batches(rank)) for rank in pair.ours.data_ranks]
    theirs = [len(pair.theirs.micro_batches(rank)) for rank in pair.theirs.data_ranks]
    if ours == theirs:
        return ""
    if len(ours) == len(theirs):
        return "give the baseline the same micro-batches as the command"
    if len(ours) == 1:
        return "run the baseline in one process, with the command's micro-batches"
    return "use plain DDP with the same ranks and micro-batches as the baseline"


def _reads_parts_of_more_sequences(pair: StepPair) -> bool:
    """As when each context-parallel rank takes its part of a batch of its own."""
    parts, rest = divmod(pair.match.ours, pair.match.theirs)
    joined_lengths = {parts * row_length(samples) for samples in pair.ours.samples()}
    return parts > 1 and not rest and joined_lengths == set(map(row_length, pair.theirs.samples()))


def _advice_on_samples(pair: StepPair) -> str:
    """For samples that never were the same."""
    number, match = pair.ours.number, pair.match
    if match.ours != match.theirs:
        counts = (
            f"at step {number} the command reads {match.ours} samples, and the baseline "
            f"{match.theirs}"
        )
        if _reads_parts_of_more_sequences(pair):
            return (
                f"{counts} that are {match.ours // match.theirs} times as long: ranks that split "
                "sequences must read the same batch, so split the data by the data-parallel rank"
            )
        return f"{counts}: give both the same number in a step"
    advice = _advice_to_split_alike(pair) or "have both read the same data in the same order"
    return (
        f"at step {number} the command and the baseline read other samples, and the "
        f"baseline could not be given the command's: {advice}"
    )
