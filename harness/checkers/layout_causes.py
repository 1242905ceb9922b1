"""Names what is wrong with a gradient in terms of the layout. It decides nothing.

A cause says which parameters are wrong, as a kind such as the layer norms, and along which axis.
It is given only if it accounts for every tensor that is wrong in its own right.
"""

import itertools
import re
import statistics
from collections.abc import Callable, Collection, Iterator

from harness.causes import Cause
from harness.causes import layouts as causes
from harness.causes.scripts import multiple_before_clipping, multiple_of_the_baseline
from harness.checkers import first_module
from harness.checkers.first_module import FirstModule, is_a_norm, module_of
from harness.checkers.gradient_errors import GradientErrors, copies_of, is_near
from harness.checkers.gradient_noise import StepPair
from harness.events.records import whole_name
from harness.events.steps import Step
from harness.judge.tensors import Gap

AXES = ("tensor", "context", "pipeline", "expert", "data")
KINDS_BY_NAME = ("norms", "biases", "routers", "experts", "embeddings", "norms and biases")
TENSORS_EXAMINED = 16  # for the axis along which replicas differ
# Replicas that are multiples of each other leave less than this share of their difference over.
LEFT_BY_A_MULTIPLE = 0.1


def of_unequal_replicas(step: Step, unequal: Collection[str], first_step: Step) -> Cause | None:
    """As far as shows without a baseline. None if plain data parallelism says it all."""
    axes = differing_axes(step, unequal)
    if axes in ((), ("data",)):
        return None
    if ratio := _ratio_of_replicas(step, unequal):
        return causes.clip_alone_over(axes, ratio)
    return causes.differ_over(_Kinds(step, first_step).whose(unequal), axes)


class LayoutCauses:
    def __init__(self, errors: GradientErrors, unequal: Collection[str], first_step: Step) -> None:
        """`unequal` names the tensors whose replicas have different gradients."""
        self._errors, self._unequal = errors, unequal
        self._step = errors.pair.ours
        self._kinds = _Kinds(self._step, first_step)

    def cause(self, where: FirstModule) -> Cause | None:
        causes_that_fit = itertools.chain(
            self._skipped_by_clipping(),
            self._clipped_alone(),
            self._not_reduced(where),
            self._multiple(),
            self._unequal_from(where),
        )
        return next(causes_that_fit, None)

    def _skipped_by_clipping(self) -> Iterator[Cause]:
        """Some replicas are right, and the others are all larger by one factor."""
        tensors = self._errors.as_stepped
        wrong = [name for name, error in tensors.items() if error.is_off()]
        if not (self._unequal and _may_be_clipped(self._errors.pair)) or len(wrong) == len(tensors):
            return
        largest = max(wrong, key=lambda name: tensors[name].mean.truth, default=None)
        if largest is None:
            return
        factor = max(gap.fit().factor for gap in tensors[largest].copies)
        ranks: set[int] = set()
        for name in wrong:
            error = tensors[name]
            for index, gap in enumerate(error.copies):
                if not error.is_within(gap, 1.0):
                    if factor <= 1 or not error.is_within(gap, factor):
                        return
                    holders = self._step.gradients.replicas[name].values()
                    ranks.update(replicas[index % len(replicas)] for replicas in holders)
        yield causes.clipping_skips(self._kinds.whose(wrong), factor, tuple(sorted(ranks)))

    def _clipped_alone(self) -> Iterator[Cause]:
        """Nothing is wrong but that the ranks scale by different factors."""
        step, errors = self._step, self._errors
        if step.clip_factors and errors.wrong:
            return
        factors = step.clip_factors or self._factors_by_rank()
        if factors and min(factors.values()) < 0.98 * max(factors.values()):
            ratio = max(factors.values()) / min(factors.values())
            is_a_count = any(is_near(ratio, count) for count in counts_of(step).values())
            axes = _axes_between(step, factors, lambda a, b: not is_near(factors[a], factors[b]))
            if axes not in ((), ("data",)) and (step.clip_factors or not is_a_count):
                yield causes.clip_alone_over(axes, ratio)

    def _factors_by_rank(self) -> dict[int, float]:
        """Of clipping that was not seen. The tensors that a rank holds whole show its factor."""
        if not _may_be_clipped(self._errors.pair):
            return {}
        factors: dict[int, float] = {}
        tensors = self._errors.as_stepped
        for name in sorted(tensors, key=lambda name: -tensors[name].mean.truth):
            error = tensors[name]
            if name in self._step.gradients and not self._step.gradients.is_split(name):
                ranks = self._step.gradients.ranks(name)
                for rank, gap in zip(ranks, itertools.cycle(error.copies)):
                    factor = factors.setdefault(rank, gap.fit().factor)
                    if factor <= 0 or not error.is_within(gap, factor):
                        return {}
        return factors

    def _not_reduced(self, where: FirstModule) -> Iterator[Cause]:
        errors, step = self._errors, self._step
        axes = differing_axes(step, [name for name in errors.wrong if name in self._unequal])
        if not axes or (where.fault == first_module.WRONG_BACKWARD and axes == ("tensor",)):
            return
        means = [(errors.tensors[n], _distinct_replicas(step, n, axes)) for n in errors.wrong]
        whose = self._kinds.whose(errors.wrong)
        if all(error.mean_is(errors.common_factor / count) for error, count in means):
            yield causes.not_reduced_over(whose, axes, is_a_sum=True)
        elif all(error.mean_is(errors.common_factor) for error, _ in means):
            yield causes.not_reduced_over(whose, axes, is_a_sum=False)

    def _multiple(self) -> Iterator[Cause]:
        errors = self._errors
        if not errors.wrong:
            return
        wrong, common = errors.wrong, errors.common_factor
        factor = Gap.total(errors.tensors[name].mean for name in wrong).fit().factor
        if factor <= 0 or any(errors.tensors[name].is_off(factor) for name in wrong):
            return
        # A gradient that is no larger than its noise may be on either side.
        unsure = {n for n, error in errors.tensors.items() if not error.would_show(factor / common)}
        whose = self._kinds.whose(wrong, unsure)
        if common != 1:
            # It is not known which of the two groups is right. The one with a plain name is wrong.
            others = [name for name in errors.tensors if name not in wrong]
            theirs = self._kinds.whose(others, unsure)
            named = [causes.of_a_kind(kind) for kind in KINDS_BY_NAME]
            if theirs in named and whose not in named:
                whose, factor, common = theirs, common, factor
        factor /= common
        equals = equal_counts(factor, self._step)
        if whose == causes.of_a_kind("experts"):
            equals = tuple(key for key in equals if "expert" in key) or equals
        may_be_clipped = _may_be_clipped(errors.pair)
        multiple = multiple_of_the_baseline(factor, equals)
        # A fault before clipping would have changed the norm, and with it all other gradients.
        is_after_clipping = may_be_clipped and common == 1 and errors.tensors is errors.as_stepped
        if is_after_clipping and factor > 1 and not equals:
            yield causes.clipping_skips(whose, factor, ranks=())
        elif common != 1 and may_be_clipped:
            yield multiple_before_clipping(causes.some_are_a_multiple(whose, multiple))
        else:
            yield causes.some_are_a_multiple(whose, multiple, common_factor=common)

    def _unequal_from(self, where: FirstModule) -> Iterator[Cause]:
        wrong = [name for name in self._errors.wrong if name in self._unequal]
        axes = differing_axes(self._step, wrong)
        if axes in ((), ("data",)):
            return
        if where.fault == first_module.WRONG_BACKWARD:
            yield causes.backward_not_reduced(axes)
        elif where.fault == first_module.WRONG_OUTPUT:
            yield causes.forward_not_reduced(axes)
        else:
            yield causes.differ_over(self._kinds.whose(wrong), axes)


def _may_be_clipped(pair: StepPair) -> bool:
    """Clipping that is written by hand shows by a norm that is a round number."""
    if pair.theirs.clip_factors:
        return min(pair.theirs.clip_factors.values()) < 1
    return abs(pair.size / float(f"{pair.size:.2g}") - 1) < max(1e-4, pair.theirs.eps / 4)


# Factors.


def counts_of(step: Step) -> dict[str, int]:
    """What a gradient may be multiplied or divided by in error, by the keys of its wordings."""
    groups = step.topology.groups[step.ranks[0]]
    counts = {axis: len(getattr(groups, axis)) for axis in groups.axes}
    micro_batches = len(step.micro_batches(step.data_ranks[0])) or 1
    ranks = len(step.data_ranks)
    counts["micro-batches" if groups.pipeline else "accumulation"] = micro_batches
    counts["data" if groups.axes else "ranks"] = ranks
    if ranks > 1 and micro_batches > 1:
        counts["both"] = ranks * micro_batches
    if ranks > 1 and groups.context:
        counts["data and context"] = ranks * len(groups.context)
    return {key: count for key, count in counts.items() if count > 1}


def equal_counts(factor: float, step: Step) -> tuple[str, ...]:
    equals = []
    for key, count in counts_of(step).items():
        if is_near(factor, count):
            equals.append(key)
        elif is_near(factor, 1 / count):
            equals.append(f"1/{key}")
    return tuple(equals)


def _ratio_of_replicas(step: Step, names: Collection[str]) -> float | None:
    """The largest, if the replicas of each tensor are only multiples of each other."""
    ratios, left, apart = [], 0.0, 0.0
    for name in itertools.islice(names, TENSORS_EXAMINED):
        first, *others = copies_of(step, name, scales={})
        for gap in (Gap.of(other, first) for other in others):
            fit = gap.fit()
            left, apart = left + fit.rest**2, apart + gap.squared
            if fit.factor > 0 and not is_near(fit.factor, 1):
                ratios.append(max(fit.factor, 1 / fit.factor))
    return statistics.median(ratios) if ratios and left < LEFT_BY_A_MULTIPLE**2 * apart else None


# Axes.


def differing_axes(step: Step, names: Collection[str]) -> tuple[str, ...]:
    """Those along which the replicas of these tensors have different gradients."""
    found: set[str] = set()
    for name in itertools.islice(names, TENSORS_EXAMINED):
        digests = {rank: held.part.digest for rank, held in step.gradient_slices[name].items()}

        def differ(rank: int, other: int, digests: dict[int, str] = digests) -> bool:
            return digests[rank] != digests[other]

        for ranks in step.gradients.replicas[name].values():
            found.update(_axes_between(step, ranks, differ))
    return tuple(axis for axis in AXES if axis in found)


def _axes_between(
    step: Step, ranks: Collection[int], differ: Callable[[int, int], bool]
) -> tuple[str, ...]:
    found = {
        _axis_between(step, rank, other)
        for rank, other in itertools.combinations(ranks, 2)
        if differ(rank, other)
    }
    if "data" in found:  # expert groups lie within the data axis
        found.discard("expert")
    return tuple(axis for axis in AXES if axis in found)


def _axis_between(step: Step, rank: int, other: int) -> str | None:
    """None if they are apart on several."""
    groups = step.topology.groups[rank]
    if axis := next((a for a in AXES[:-1] if other in getattr(groups, a)), None):
        return axis
    ours, theirs = step.topology.place(rank), step.topology.place(other)
    return "data" if ours._replace(data=theirs.data) == theirs else None


def _distinct_replicas(step: Step, name: str, axes: tuple[str, ...]) -> int:
    """How many terms a sum over those axes has."""
    if name not in step.gradients:
        return 1
    ranks = next(iter(step.gradients.replicas[name].values()))
    places = map(step.topology.place, ranks)
    return len({tuple(getattr(place, axis) for axis in axes) for place in places})


# Kinds of parameters.


class _Kinds:
    """Finds the words for a set of parameters, by their names, their modules and who holds them."""

    def __init__(self, step: Step, first_step: Step) -> None:
        self._step, self._names = step, set(step.gradients)
        self._classes = {run.name: run.kind for run in first_module.modules_of(first_step)}

    def whose(self, names: Collection[str], unsure: Collection[str] = ()) -> Cause:
        """The kind that they make up, or else one that they all belong to."""
        chosen = set(names)
        kinds = [(causes.of_a_kind(kind), members) for kind, members in self._kinds()]
        for cause, members in (*kinds, *self._stages(chosen), *self._module(chosen)):
            if chosen <= members and members - chosen <= set(unsure):
                return cause
        # A fault often spares some of a kind, such as the norm after the last layer.
        if len({module_of(name) for name in chosen}) > 1:
            for kind, members in self._kinds():
                if chosen <= members and kind in KINDS_BY_NAME:
                    return causes.of_a_kind(kind)
        return causes.of_a_kind("these")

    def _kinds(self) -> Iterator[tuple[str, set[str]]]:
        names, step = self._names, self._step
        norms = {n for n in names if is_a_norm(module_of(n), self._classes.get(module_of(n), ""))}
        biases = self._matching(r"bias[^.]*$")
        routers = self._matching(r"router|(^|\.)(gate|wg)(\.(weight|bias|wg)|$)") - norms
        experts = self._matching(r"(?<!shared_)expert") - routers
        replicated = {name for name in names if self._is_replicated(name)}
        has_experts = any(groups.expert for groups in step.topology.groups.values())
        if has_experts and not experts:
            experts = names - replicated
        embeddings = self._matching(r"emb|(^|\.)w[tp]e\.")
        embeddings |= {n for n in names if "Embedding" in self._classes.get(module_of(n), "")}
        yield "all", names
        yield "norms", norms
        yield "biases", biases
        yield "routers", routers if experts else set()
        yield "experts", experts
        yield "embeddings", embeddings - norms
        yield "norms and biases", norms | biases
        yield "tied", {name for name in names if len(self._stages_of(name)) > 1}
        yield "all but experts", names - experts
        yield "replicated", replicated
        yield "sharded", names - replicated

    def _matching(self, pattern: str) -> set[str]:
        return {name for name in self._names if re.search(pattern, whole_name(name), re.I)}

    def _is_replicated(self, name: str) -> bool:
        """Whether the ranks that split a layer or its experts between them all hold the same."""
        replicas = next(iter(self._step.gradients.replicas[name].values()))
        groups = self._step.topology.groups[replicas[0]]
        if peers := groups.tensor or groups.expert:
            return set(peers) <= set(replicas)
        return len(replicas) > 1

    def _stages_of(self, name: str) -> set[int]:
        return {self._step.topology.place(r).pipeline for r in self._step.gradients.ranks(name)}

    def _stages(self, chosen: set[str]) -> Iterator[tuple[Cause, set[str]]]:
        stages = {stage for name in chosen for stage in self._stages_of(name)}
        members = {name for name in self._names if self._stages_of(name) <= stages}
        if members != self._names:
            yield causes.of_stages(tuple(sorted(stages))), members

    def _module(self, chosen: set[str]) -> Iterator[tuple[Cause, set[str]]]:
        """The smallest that holds them all."""
        paths = (module_of(name).split(".") for name in chosen)
        shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
        if module := ".".join(parts[0] for parts in shared):
            members = {name for name in self._names if name.startswith(f"{module}.")}
            yield causes.of_a_module(module), members
