"""Where the command's gradient is not that of one process: finds out whether that is a fault.

It need not be, since plain data parallelism itself differs from one process if samples are coupled,
if the loss is a sum, or if each rank draws noise that cannot be handed over. One process is run on
each share of the batch to tell (see `shares.py`).

A finding stands unless those runs show coupling that could account for it. If they do, the gradient
is judged beside plain data parallelism on the command's ranks. That runs the script's distributed
code again, and would copy a fault in it. So the command must also have the mean of the shares'
gradients or, where noise forbids that, at least the size of one process's gradient.
"""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence

from harness.causes import scripts as causes
from harness.checkers.asked_engines import engine_of
from harness.checkers.base import Compared, Doubt, Note, NotJudged, Rerun, Result
from harness.checkers.effect import judged_by_effect
from harness.checkers.feeding import verdict_of
from harness.checkers.gradient_causes import explain_factor
from harness.checkers.gradient_noise import FEW_STEPS, LARGE_MODEL, StepPair, random_draws
from harness.checkers.replicas import compare_gradients
from harness.events.steps import Step
from harness.judge.tensors import Gap
from harness.judge.trace import NOISE_MARGIN, Figure
from harness.judge.verdict import CannotJudge, Outcome, shortlist
from harness.scripts.baseline import BaselineRuns
from harness.scripts.deriving.one_process import Found, NoBaseline, Search, discard, samples_in
from harness.scripts.deriving.shares import SideBySide, shares_of

# Each is a share of the command's distance from the whole batch's gradient.
EXPLAINED = 0.5  # the shares' mean is nearer than this
EXPLAINED_EXACTLY = 0.05  # what each tensor may be off beyond rounding, as at a ReLU's corner
TOO_LITTLE_COUPLING = 0.25  # to account for the distance
NO_COUPLING = 0.1
NEARLY_A_MULTIPLE = 0.15  # what is left after each tensor's own factor
# Under other noise, a gradient's size is right if it is nearer to 1 than to 2 times the other's.
SCALE_LIMIT = math.sqrt(2)
SAME_LOSS = 2e-6
_ADVICE = "give --baseline with plain DDP on the same ranks, once you trust that"

Gaps = Mapping[tuple[int, str], Gap]  # by step and tensor


class GradientReview:
    def __init__(
        self,
        search: Search,
        one_process: BaselineRuns,
        judge_beside: Callable[[BaselineRuns], list[Result]],
    ) -> None:
        self._search, self._one_process, self._judge_beside = search, one_process, judge_beside
        self._run, self._whole = one_process.command, one_process.run
        self._first = self._run.steps[0]
        self.plain: Found | None = None  # if the gradient was judged beside it
        self._has_the_noise = False  # in the runs on the shares
        self._batch_is_fixed = False  # one process reads the whole batch, whatever its flags say

    def reviewed(self, results: list[Result]) -> list[Result]:
        """`results` are those of the gradient's checker beside one process."""
        verdict = verdict_of(results, len(self._first.ranks))
        if verdict.outcome is Outcome.AGREES or self._is_beyond_doubt(results):
            return results
        left_out = {result.step for result in results if isinstance(result, NotJudged)}
        left_out_steps = {step for step in left_out if step is not None}
        sides = SideBySide(self._run, self._whole, left_out=left_out_steps)
        if not sides.steps:
            return results
        if self._only_its_engine_clips():
            why = "the command's engine clips the gradient, which one process does not"
            return self._beside_plain(why, sides.from_the_whole(), is_exact=True)
        has_findings = bool(verdict.findings)
        total = Gap.total(sides.from_the_whole().values())
        is_only_the_step = {finding.quantity for finding in verdict.findings} == {"update"}
        if is_only_the_step and total.squared <= (NOISE_MARGIN * self._run.eps) ** 2 * total.truth:
            return results
        is_a_multiple = _is_a_multiple(sides.from_the_whole())
        if has_findings and is_a_multiple and not self._may_be_a_sum(sides.from_the_whole()):
            return results
        is_a_fault = has_findings and (is_a_multiple or self._has_the_same_losses(sides.steps))
        with_shares = self._with_shares(left_out_steps, first_wrong=_first_wrong(results))
        if with_shares is None:
            return results if is_a_fault else self._without_shares(sides, has_findings)
        return self._by_the_shares(results, with_shares, has_findings, is_a_fault)

    def _is_beyond_doubt(self, results: Sequence[Result]) -> bool:
        """Whether plain data parallelism would have given the same answer."""
        if any(figure.quantity == "samples" for _, figure in _failures(results)):
            return True
        if not all(result.figure.passes for result in compare_gradients(self._first)):
            return True
        is_split = len(self._first.samples()) != len(self._whole.steps[0].samples())
        return not (is_split or len(self._first.data_ranks) > 1 or self._only_its_engine_clips())

    def _only_its_engine_clips(self) -> bool:
        """As DeepSpeed does by its config, which the baseline has not got."""
        has_lost_it = engine_of(self._whole.steps[0]) != engine_of(self._first)
        we_clip = any(f < 1 for step in self._run.steps for f in step.clip_factors.values())
        they_clip = any(step.clip_factors for step in self._whole.steps)
        return "DeepSpeed" in engine_of(self._first) and has_lost_it and we_clip and not they_clip

    def _may_be_a_sum(self, gaps: Gaps) -> bool:
        """Plain data parallelism takes the mean of the sums of the ranks."""
        ranks, passes = self._search.sizes.data_ranks, self._search.sizes.passes
        factor = Gap.total(gaps.values()).fit().factor
        return any(abs(factor * count - 1) < 0.05 for count in (ranks, passes, ranks * passes))

    def _has_the_same_losses(self, steps: Sequence[int]) -> bool:
        """Then the forward passes are one process's, and no coupling is behind the difference."""

        def loss_of(step: Step) -> float:
            return statistics.mean(map(sum, step.losses.values())) if step.losses else math.nan

        pairs = ((self._run.steps[number - 1], self._whole.steps[number - 1]) for number in steps)
        return all(math.isclose(loss_of(a), loss_of(b), rel_tol=SAME_LOSS) for a, b in pairs)

    # The shares.

    def _with_shares(self, left_out: set[int], first_wrong: int) -> SideBySide | None:
        """None if one process cannot be run on them."""
        shares = shares_of(self._first)
        if not shares or not self._first.match(self._whole.steps[0]).is_same:
            return None
        # A step with fewer passes, as at the end of an epoch, has other shares.
        steps = self._run.steps[: len(self._whole.steps)]
        steps = steps[: next((i for i, s in enumerate(steps) if shares_of(s) != shares), None)]
        gaps = StepPair(self._first, self._whole.steps[0]).gaps
        if sum(gap.elements for gap in gaps.values()) >= LARGE_MODEL:
            steps = steps[: max(first_wrong, FEW_STEPS)]
        if len(steps) < first_wrong:
            return None
        smaller = self._search.one_share(self._search.sizes.batch // len(shares))
        runs = smaller.runs if smaller else self._one_process
        by_itself = (runs.unordered_run or runs.run).steps[0]
        self._batch_is_fixed = samples_in(by_itself) == self._search.sizes.batch
        try:
            with contextlib.ExitStack() as stack:
                on_shares = []
                for rank, index in shares:
                    purpose = f"on the samples of rank {rank}"
                    how = Rerun(
                        purpose=purpose, steps=len(steps), samples_of=rank, micro_batch=index
                    )
                    on_shares.append(stack.enter_context(runs.rerun(how)))
                self._has_the_noise = all("noise" in run.handed_over.kinds for run in on_shares)
                sides = SideBySide(self._run, self._whole, on_shares, shares, left_out)
        except CannotJudge:
            return None
        finally:
            if smaller:
                discard(smaller)
        return sides if sides.steps else None

    def _by_the_shares(
        self, results: list[Result], sides: SideBySide, has_findings: bool, is_a_fault: bool
    ) -> list[Result]:
        from_whole, from_shares = sides.from_the_whole(), sides.from_the_shares()
        bounds = {place: bound for place, bound in _bounds(results).items() if place in from_whole}
        failing = {(step, figure.tensor) for step, figure in _failures(results)}
        places = (failing & from_whole.keys()) or set(from_whole)
        distance = _distance(from_whole, places)
        combination = sides.combination(places)
        is_a_sum = combination.total_weight > (1 + len(sides.shares)) / 2
        if is_a_sum and (doubt := self._doubt_about_a_sum(from_whole, from_shares)):
            return [doubt]
        if _distance(from_shares, places) <= EXPLAINED * distance:
            is_a_mean = abs(combination.total_weight - 1) < max(2 * self._run.eps, 1e-4)
            if has_findings and is_a_mean and combination.rest <= NO_COUPLING * distance:
                note = "plain DDP does the same, as it weights each pass's mean loss equally"
                return [*results, Note(f"{note}: to accept that, give it as --baseline")]
            why = "the samples of a pass are coupled"
            if is_a_sum:
                why = "the loss is a sum over the samples, and ranks take the mean of their sums"
            return self._beside_plain(why, from_shares, is_exact=True, slack=from_whole)
        rounding = math.hypot(*(bounds.get(place, 0.0) for place in places))
        is_coupled = combination.rest > max(TOO_LITTLE_COUPLING * distance, rounding)
        if is_a_fault or (has_findings and not is_coupled):
            return results
        if _is_a_multiple(from_shares):
            return list(self._multiples(from_shares))
        are_coarse = sides.shares[0].micro_batch is None
        if are_coarse or (self._draws_noise() and not self._has_the_noise and not has_findings):
            return self._beside_plain(self._why_it_differs(), from_shares, is_exact=False)
        return self._beside_plain(self._why_it_differs(), from_shares, is_exact=True)

    def _doubt_about_a_sum(self, from_whole: Gaps, from_shares: Gaps) -> Doubt | None:
        """A sum that is divided by a constant looks the same, and that may be the batch's size.

        So only a script whose flags set its batch, and that averages all its passes, can agree.
        """
        if not _is_a_multiple(from_whole) or not self._may_be_a_sum(from_whole):
            return None
        is_the_mean = abs(Gap.total(from_shares.values()).fit().factor - 1) < 0.05
        if is_the_mean and not self._batch_is_fixed:
            return None
        factor = Gap.total(from_whole.values()).fit().factor
        return Doubt(
            f"the gradient is {factor:.2f} times one process's, as the loss is a sum over the "
            "samples, and ranks or passes take the mean of their sums. That is a fault if the sum "
            f"is meant to be divided by the batch's size once. If it is not, {_ADVICE}"
        )

    def _without_shares(self, sides: SideBySide, has_findings: bool) -> list[Result]:
        results = self._beside_plain(self._why_it_differs(), sides.from_the_whole(), is_exact=False)
        if has_findings:
            gap = Gap.total(sides.from_the_whole().values())
            results.append(
                Doubt(
                    f"the gradient is {math.sqrt(gap.squared / (gap.truth or 1)):.2%} off that of "
                    "one process, which could not be run on each rank's samples to tell a fault "
                    f"from a loss that couples them: {_ADVICE}"
                )
            )
        return results

    def _draws_noise(self) -> bool:
        return any(map(random_draws, self._run.steps))

    def _why_it_differs(self) -> str:
        if any(forward.batch_norm for _, forward in self._first.all_micro_batches()):
            return "batch norm couples the samples of a pass"
        if not self._first.match(self._whole.steps[0]).is_same:
            return "one process could not be given the command's samples"
        return "each rank draws its own noise" if self._draws_noise() else "samples may be coupled"

    # Plain data parallelism, and the checks that it has not copied a fault.

    def _beside_plain(
        self, why: str, gaps: Gaps, is_exact: bool, slack: Gaps | None = None
    ) -> list[Result]:
        """`gaps` are from one process. If `is_exact`, a correct command has none but rounding."""
        try:
            self.plain = self._search.plain_data_parallelism()
        except NoBaseline as error:
            text = f"{why}, and plain data parallelism could not be derived: give it as --baseline"
            return [Doubt(f"{text}. {error}"), *self._judge_the_scale(gaps)]
        results = self._judge_beside(self.plain.runs)
        results.append(Note(f"{why}, so the gradient's baseline is plain data parallelism"))
        if names := judged_by_effect(self._run):
            listed = shortlist(tuple(sorted(names)))
            text = f"plain data parallelism repeats how the optimizer steps {listed}"
            results.append(Doubt(f"{text}, so a fault in that would pass: {_ADVICE}"))
        if is_exact:
            return [*results, *self._judge_the_rest(gaps, _bounds(results), slack or {})]
        what = "a fault that plain data parallelism shares, unless it changes the gradient's size"
        return [*results, NotJudged(what), *self._judge_the_scale(gaps)]

    def _judge_the_rest(
        self, gaps: Gaps, bounds: Mapping[tuple[int, str], float], slack: Gaps
    ) -> Iterator[Result]:
        wrong = []
        for (step, name), gap in gaps.items():
            clip_factor = min(self._run.steps[step - 1].clip_factors.values(), default=1.0)
            allowed = 2 * bounds.get((step, name), math.inf) / clip_factor
            if (step, name) in slack:
                allowed = max(allowed, EXPLAINED_EXACTLY * math.sqrt(slack[step, name].squared))
            if math.sqrt(gap.squared) > allowed:
                wrong.append((step, name))
        wrong_steps = {step for step, _ in wrong}
        wrong_gaps = {place: gaps[place] for place in wrong}
        # In one step of many, rounding may have pushed a value across a corner.
        is_a_corner = len(wrong_steps) == 1 and len({step for step, _ in gaps}) > 2
        if wrong and _is_a_multiple(wrong_gaps) and len(wrong_steps) > 1:
            yield from self._multiples(wrong_gaps)
        elif wrong and not (is_a_corner and _share_of_the_gradient(wrong_gaps, gaps) < 0.05):
            names = shortlist(tuple(dict.fromkeys(name for _, name in wrong)))
            yield Doubt(
                f"at step {min(wrong_steps)}, the gradient of {names} is neither one process's, "
                "nor the mean of one process's on each rank's samples. That is a fault, unless "
                f"the loss couples samples both within ranks and across them: then {_ADVICE}"
            )

    def _multiples(self, gaps: Gaps) -> Iterator[Result]:
        """Findings for the tensors that are a multiple of the shares' mean."""
        number = min(step for step, _ in gaps)
        step = self._run.steps[number - 1]
        first = {name: gap for (at, name), gap in gaps.items() if at == number}
        bounds = {n: 2 * gap.fit().rest + step.eps * gap.fit().truth for n, gap in first.items()}
        wrong = {name: gap for name, gap in first.items() if gap.squared > bounds[name] ** 2}
        if not wrong:
            yield Doubt(f"the gradient seems to be a multiple of one process's: {_ADVICE}")
            return
        factor = Gap.total(wrong.values()).fit().factor
        cause = explain_factor(factor, StepPair(step, self._whole.steps[number - 1]))
        for name, gap in wrong.items():
            error = math.sqrt(gap.squared)
            figure = Figure("gradient", name, error, bounds[name], cause=cause, fit=gap.fit())
            yield Compared(step.moment, figure, step.ranks)
        yield Note("samples are coupled, so the baseline ran on each rank's own, to be averaged")

    def _judge_the_scale(self, gaps: Gaps) -> Iterator[Result]:
        """A size that is off by the ranks or the passes in each step is no accident of noise."""
        ratios = {}
        for number in dict.fromkeys(step for step, _ in gaps):
            gap = Gap.total(gap for (step, _), gap in gaps.items() if step == number)
            if gap.truth and (size := gap.distance(of_value=1, of_truth=0)):
                ratios[number] = size / math.sqrt(gap.truth)
        factor = statistics.geometric_mean(ratios.values() or [1.0])
        if 1 / SCALE_LIMIT < factor < SCALE_LIMIT:
            return
        sizes = self._search.sizes
        counts = {"ranks": sizes.data_ranks, "accumulation": sizes.passes}
        counts["both"] = sizes.data_ranks * sizes.passes
        equals = tuple(key for key, count in counts.items() if 0.8 < factor / count < 1.25)
        # Smaller batches may well have larger gradients under batch norm, and a sum smaller ones.
        has_batch_norm = any(forward.batch_norm for _, forward in self._first.all_micro_batches())
        is_steady = len(ratios) >= FEW_STEPS and min(ratios.values()) > SCALE_LIMIT
        if equals and is_steady and not has_batch_norm:
            cause = causes.multiple_of_the_baseline(factor, equals)
            step = self._run.steps[min(ratios) - 1]
            figure = Figure("gradient norm", "", factor - 1, SCALE_LIMIT - 1, cause=cause)
            yield Compared(step.moment, figure, step.ranks)
        else:
            yield Doubt(
                f"the gradient is {factor:.2f} times as large as one process's. Look at what the "
                f"loss is multiplied or divided by, and {_ADVICE}"
            )


def _failures(results: Sequence[Result]) -> list[tuple[int, Figure]]:
    compared = (result for result in results if isinstance(result, Compared))
    return [(result.moment.step, result.figure) for result in compared if not result.figure.passes]


def _first_wrong(results: Sequence[Result]) -> int:
    return min((step for step, _ in _failures(results)), default=1)


def _bounds(results: Sequence[Result]) -> dict[tuple[int, str], float]:
    return {
        (result.moment.step, result.figure.tensor): result.figure.bound
        for result in results
        if isinstance(result, Compared) and result.figure.quantity == "gradient"
    }


def _distance(gaps: Gaps, places: set[tuple[int, str]]) -> float:
    return math.sqrt(sum(gaps[place].squared for place in places))


def _share_of_the_gradient(wrong: Gaps, gaps: Gaps) -> float:
    """Of the steps in which they are wrong."""
    steps = {step for step, _ in wrong}
    size = sum(gap.truth for (step, _), gap in gaps.items() if step in steps)
    return math.sqrt(sum(gap.squared for gap in wrong.values()) / size) if size else math.inf


def _is_a_multiple(gaps: Gaps) -> bool:
    """Whether each tensor has one factor over all steps, as neither coupling nor noise gives."""
    by_name: dict[str, list[Gap]] = {}
    for (_, name), gap in gaps.items():
        by_name.setdefault(name, []).append(gap)
    totals = [Gap.total(of_a_tensor) for of_a_tensor in by_name.values()]
    rest = math.hypot(*(total.fit().rest for total in totals))
    return rest < NEARLY_A_MULTIPLE * math.sqrt(sum(total.squared for total in totals))
