"""Ranks that hold the same slice of a tensor must hold the same values."""

import functools
from collections.abc import Callable, Iterator

from harness.causes import Cause
from harness.causes import scripts as causes
from harness.causes.state import not_as_on_rank
from harness.checkers.base import Checker, Compared, Context, Located, Note, Result
from harness.checkers.effect_causes import is_reduced_unseen, why_replicas_end_apart
from harness.checkers.first_module import last_to_differ
from harness.checkers.layout_causes import of_unequal_replicas
from harness.events.recording import Recording
from harness.events.records import Part
from harness.events.steps import TENSOR_PARALLEL_ROUNDINGS, Sharded, State, Step
from harness.events.tensors import TensorStore
from harness.judge.tensors import distance, holds, identical, norm
from harness.judge.trace import Figure
from harness.judge.verdict import CannotJudge

# It gets the rank that differs, and the first rank that holds the same slice.
Explain = Callable[[int, int], Cause]


class Replicas(Checker):
    """Of a step's weights, gradient and new weights, only the first to differ is reported."""

    subject = "the replicas"
    events = (Step, State)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._step: Step | None = None
        self._agree_so_far = True  # in that step
        self._first_step: Step | None = None
        self._is_located = False

    def feed(self, event: Step | State) -> Iterator[Result]:
        if isinstance(event, Step):
            yield from self._feed_step(event)
        elif self._step is None:
            yield from _compare_digests(event)
        elif self._agree_so_far:
            names = list(event.weights)
            reduced = [name for name in names if is_reduced_unseen(self._step, name)]
            others = [name for name in names if name not in reduced]
            yield from _compare(self._step, event.weights, others, causes.replica_steps_otherwise)
            for name in reduced:
                explain = functools.partial(why_replicas_end_apart, self._step, name)
                yield from _compare(self._step, event.weights, [name], explain)

    def _feed_step(self, step: Step) -> Iterator[Result]:
        self._step = step
        self._first_step = self._first_step or step
        if step.averaged:
            yield Note(
                "the optimizer reduces the ranks' gradients itself, so their mean or sum was judged"
            )
        if step.skipping_ranks and not step.is_skipped:
            cause = causes.skipped_on_some_ranks(rank=step.skipping_ranks[0])
            yield Compared(step.moment, holds("replicas", "", False, cause), step.skipping_ranks)

        def other_weights(rank: int, first: int) -> Cause:
            if step.number == 1:
                return causes.replica_starts_otherwise(rank, first)
            return causes.replica_holds_other_weights(rank, first, after_resume=step.resumes)

        if step.number == 1 or step.resumes:
            parameters = dict.fromkeys(step.first_names.values())
            unstepped = [name for name in parameters if name not in step.before]
            yield from _compare(step, step.working, unstepped, other_weights)
        results = _compare(step, step.before, list(step.before), other_weights)
        if all(result.figure.passes for result in results):
            of_gradients = compare_gradients(step)
            results += of_gradients
            if not self._is_located and (unequal := failing_tensors(of_gradients)):
                self._is_located = True
                cause_of_all = of_unequal_replicas(step, unequal, self._first_step)
                yield Located(step.number, last_to_differ(self._first_step, unequal), cause_of_all)
        self._agree_so_far = all(result.figure.passes for result in results)
        yield from results


def require_equal_replicas(baseline: Recording) -> None:
    results = (result for step in baseline.steps for result in compare_gradients(step))
    if not all(result.figure.passes for result in results):
        raise CannotJudge("the baseline's own ranks step with different gradients")


def compare_gradients(step: Step) -> list[Compared]:
    def other_gradient(rank: int, first: int) -> Cause:
        clipped_otherwise = step.clip_factors.get(rank) != step.clip_factors.get(first)
        may_clip_alone = clipped_otherwise and step.process.engines != ("DDP",)
        return causes.replica_has_other_gradient(rank, first, may_clip_alone)

    names = [n for n in step.gradients if n not in step.averaged and not step.is_partial(n)]
    return _compare(step, step.gradients, names, other_gradient)


def failing_tensors(results: list[Compared]) -> list[str]:
    return list(dict.fromkeys(r.figure.tensor for r in results if not r.figure.passes))


def _compare(step: Step, tensors: Sharded, names: list[str], explain: Explain) -> list[Compared]:
    results = []
    for name in names:
        if any(len(ranks) > 1 for ranks in tensors.replicas.get(name, {}).values()):
            results.append(Compared(step.moment, Figure("replicas", name, 0.0)))
        for rank, first in tensors.unequal_replicas(name):
            ours, theirs = tensors.by_rank[rank][name], tensors.by_rank[first][name]
            error, size = _distance_and_size(ours, theirs, step.store)
            allowance = 0.0
            if first in step.topology.tensor_group(rank):
                allowance = TENSOR_PARALLEL_ROUNDINGS * step.eps * size
            figure = Figure("replicas", name, error, allowance, cause=explain(rank, first))
            results.append(Compared(step.moment, figure, [rank]))
    return results


def _distance_and_size(ours: Part, theirs: Part, store: TensorStore) -> tuple[float, float]:
    if ours.has_values and theirs.has_values:
        our_values, their_values = store.values(ours), store.values(theirs)
    else:
        our_values, their_values = store.sketch([ours]), store.sketch([theirs])
    # The bits of two NaNs may differ, and so do those of 0.0 and -0.0.
    error = 0.0 if identical(our_values, their_values) else distance(our_values, their_values)
    return error, norm(their_values)


def _compare_digests(state: State) -> Iterator[Compared]:
    for kind, tensors in {"masters": state.weights, **state.others}.items():
        for name in sorted(tensors):
            for rank, first in tensors.unequal_replicas(name):
                cause = not_as_on_rank(kind, rank=first)
                yield Compared(state.moment, holds("replicas", name, False, cause), [rank])
