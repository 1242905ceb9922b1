"""The scale of a gradient that the optimizer itself reduces, or takes from `main_grad`.

What such an optimizer is given does not say what it steps with. One averages over the ranks, and
another sums, since its script has divided the loss already. So the gradient is set beside the
baseline's in whichever way fits, and its scale is judged by what the optimizer made of it. SGD's
move shows the scale. Adam's and Muon's do not, but their momentum does.
"""

import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from harness.causes import effects as causes
from harness.checkers.base import Compared, Doubt, NotJudged, Result
from harness.checkers.effect_causes import FEWEST_ELEMENTS, why_this_factor, without
from harness.events.records import StateEntry
from harness.events.steps import Step, WholeGradient
from harness.judge.tensors import distance, norm
from harness.judge.trace import Figure
from harness.judge.verdict import shortlist

# Of a state's norm, beside what the gradient's own error explains.
STATE_TOLERANCE, STATE_ROUNDINGS = 0.05, 8
# These mean the same in every optimizer that has them. A `momentum_buffer` may be a sum or a mean.
_COMMON_KEYS = ("exp_avg", "exp_avg_sq")


def _reads_main_grad(step: Step, name: str) -> bool:
    return name in step.groups and step.groups[name][0].optimizer.gradients == "main_grad"


def has_an_open_scale(step: Step, name: str) -> bool:
    return name in step.averaged or _reads_main_grad(step, name)


def may_step_with_another(step: Step, name: str) -> bool:
    """Whether the gradient that was read need not be the one that the optimizer stepped with."""
    groups = step.groups.get(name, ())
    return name in step.averaged or any(g.optimizer.gradients != "grad" for g in groups)


def _possible_factors(step: Step, name: str) -> set[float]:
    """By which an optimizer may multiply the mean of what the ranks give it."""
    ranks = len(step.data_ranks)
    factors = {1.0, float(ranks)} if name in step.averaged else {1.0}
    if _reads_main_grad(step, name):
        micro_batches = len(step.micro_batches(step.data_ranks[0], cleared_too=True)) or 1
        factors |= {1 / ranks}
        factors |= {factor / micro_batches for factor in factors}
    return factors


def reduction_factors(ours: Step, theirs: Step, names: Mapping[str, str]) -> dict[str, float]:
    """For the gradients whose scale is open, the one factor that makes them the baseline's.

    It is empty if they are the baseline's as they are, or if no way of reducing explains them.
    """
    ratios, candidates = {}, set()
    for name, their_name in names.items():
        if has_an_open_scale(ours, name) or has_an_open_scale(theirs, their_name):
            our_gradient, their_gradient = ours.gradient(name), theirs.gradient(their_name)
            if our_gradient and their_gradient and our_gradient.sketch.any():
                ratios[name] = norm(their_gradient.sketch) / norm(our_gradient.sketch)
                divisors = _possible_factors(theirs, their_name)
                candidates |= {f / d for f in _possible_factors(ours, name) for d in divisors}
    if not ratios:
        return {}
    ratio = statistics.median(ratios.values())
    factor = min(candidates, key=lambda candidate: abs(ratio / candidate - 1))
    return dict.fromkeys(ratios, factor) if factor != 1 and abs(ratio / factor - 1) < 0.1 else {}


def multiplied(gradient: WholeGradient | None, factor: float) -> WholeGradient | None:
    if gradient is None or factor == 1:
        return gradient
    return gradient._replace(
        sketch=gradient.sketch.double() * factor,
        norm=gradient.norm and gradient.norm * factor,
        total=gradient.total * factor,
    )


class _Sizes(NamedTuple):
    """The norms of one parameter's state under one key, over all ranks."""

    ours: float
    theirs: float


def judge_scale(
    pairs: Sequence[tuple[Step, Step]], names: Collection[str], eps: float
) -> Iterator[Result]:
    """Of those among these parameters whose scale is open. Their moves have been found right."""
    open_names = [
        name
        for name in sorted(names)
        if any(has_an_open_scale(step, name) for pair in pairs for step in pair)
    ]
    judged = _moved_by_their_gradient(pairs, open_names)
    pending = [name for name in open_names if name not in judged]
    largest: dict[tuple[str, str], float] = {}  # momentum may cancel, and keep its old rounding
    tolerances = dict.fromkeys(pending, 0.0)
    is_rescaled = False
    for ours, theirs in pairs:
        factors = reduction_factors(ours, theirs, {name: name for name in open_names})
        is_rescaled |= bool(factors)
        for name, by_key in _state_sizes(ours, theirs, pending).items():
            error = _gradients_error(ours, theirs, name, factors.get(name, 1.0))
            tolerances[name] = max(tolerances[name], 2 * error)
            share = STATE_TOLERANCE + STATE_ROUNDINGS * eps + tolerances[name]
            figures = []
            for key, sizes in by_key.items():
                largest[name, key] = max(largest.get((name, key), 0.0), sizes.theirs)
                figures.append(_state_figure(ours, name, key, sizes, share * largest[name, key]))
            # A gradient of another size shows under every key, and most plainly where it is linear.
            figure = min(figures, key=lambda f: f.error / f.allowance)
            judged.add(name)
            yield Compared(ours.moment, figure, ours.before.ranks(name))
    stepped = {name for ours, _ in pairs for name in ours.gradients}
    if left := tuple(name for name in pending if name in stepped and name not in judged):
        if is_rescaled:
            yield Doubt(
                f"the gradient of {shortlist(left)} is the baseline's only if the optimizer scales "
                "it as it reduces, which neither its step nor its state shows: "
                "use the same optimizer in the baseline"
            )
        else:
            what = f"the scale to which the optimizer reduces the gradient of {shortlist(left)}"
            yield NotJudged(what, "as its state is not like the baseline's")


def _state_figure(step: Step, name: str, key: str, sizes: _Sizes, allowance: float) -> Figure:
    factor = sizes.ours / sizes.theirs
    why = why_this_factor(factor, ranks=len(step.data_ranks))
    cause = causes.state_of_another_size(key, factor, why)
    return Figure("optimizer state", name, abs(sizes.ours - sizes.theirs), allowance, cause=cause)


def _gradients_error(ours: Step, theirs: Step, name: str, factor: float) -> float:
    """As a share of the baseline's. It is rounding, since the gradient has been found right."""
    our_gradient, their_gradient = multiplied(ours.gradient(name), factor), theirs.gradient(name)
    if not (our_gradient and their_gradient and their_gradient.sketch.any()):
        return 0.0
    return distance(our_gradient.sketch, their_gradient.sketch) / norm(their_gradient.sketch)


def _moved_by_their_gradient(pairs: Sequence[tuple[Step, Step]], names: Sequence[str]) -> set[str]:
    """Those in the parameter groups whose first move is a multiple of the gradient, as SGD's is."""
    verdicts: dict[tuple[int, int], bool] = {}
    group_of = {}
    for name in names:
        step = next((s for s, _ in pairs if name in s.groups and _has_moved(s, name)), None)
        if step is None:
            continue
        group = step.groups[name][0]
        group_of[name] = key = group.optimizer.number, group.index
        slices = step.gradient_slices.get(name, {}).values()
        old = step.before.whole(name).double().flatten()
        if slices and all(g.part.has_values for g in slices) and len(old) >= FEWEST_ELEMENTS:
            move = step.after.whole(name).double().flatten() - old
            gradient = step.gradient_values(name).double().flatten()
            move, gradient = without(move, old), without(gradient, old)  # of weight decay
            is_a_multiple = torch.cosine_similarity(move, gradient, dim=0, eps=1e-30) < -0.9995
            verdicts[key] = verdicts.get(key, True) and bool(is_a_multiple)
    return {name for name, key in group_of.items() if verdicts.get(key)}


def _has_moved(step: Step, name: str) -> bool:
    return step.after.digests(name) != step.before.digests(name)


def _state_sizes(ours: Step, theirs: Step, names: Sequence[str]) -> dict[str, dict[str, _Sizes]]:
    """By parameter and key, where both commands hold one state, however they share it out."""
    found: dict[str, dict[str, _Sizes]] = {}
    for name in names:
        if name not in ours.groups or name not in theirs.groups or name in ours.placed:
            continue
        is_alike = ours.groups[name][0].optimizer.name == theirs.groups[name][0].optimizer.name
        shape = ours.before.parts(name)[0].region.shape
        weights_norm = norm(ours.after.whole(name))
        for key in {key for entries in theirs.state_after(name).values() for key in entries}:
            our_entries, their_entries = _shards(ours, name, key), _shards(theirs, name, key)
            if not (our_entries and their_entries and (is_alike or key in _COMMON_KEYS)):
                continue
            if _is_a_stack(our_entries, shape) and _is_a_stack(their_entries, shape):
                stacks = _stacked(ours, name, key), _stacked(theirs, name, key)
                by_name = dict(zip(_stacked_names(ours, name), map(_Sizes, *stacks), strict=False))
            elif _are_shards_of(our_entries, shape) and _are_shards_of(their_entries, shape):
                by_name = {name: _Sizes(_norm(our_entries), _norm(their_entries))}
            else:
                continue
            for member, sizes in by_name.items():
                is_a_master_copy = abs(sizes.theirs - weights_norm) < 0.01 * weights_norm
                if member in names and sizes.theirs > 0 and not is_a_master_copy:
                    found.setdefault(member, {})[key] = sizes
    return found


def _shards(step: Step, name: str, key: str) -> list[StateEntry]:
    """Of replicas, one."""
    entries = [entries[key] for entries in step.state_after(name).values() if key in entries]
    tensors = [e for e in entries if e.part and e.part.dtype.is_floating_point]
    if any(entry.copys_digest for entry in tensors):
        return []
    is_replicated = len({(e.part.digest, e.part.region) for e in tensors if e.part}) == 1
    is_whole = all(e.projection is not None for e in tensors)
    return tensors[:1] if is_replicated and is_whole else tensors


def _are_shards_of(entries: Sequence[StateEntry], shape: tuple[int, ...]) -> bool:
    """With room for padding. A state that each rank keeps of its own gradient is twice as large."""
    elements = sum(entry.part.region.size for entry in entries if entry.part)
    return math.prod(shape) <= elements < 2 * math.prod(shape)


def _norm(entries: Sequence[StateEntry]) -> float:
    return math.hypot(*(entry.norm for entry in entries))


def _is_a_stack(entries: Sequence[StateEntry], shape: tuple[int, ...]) -> bool:
    """Distributed Muons keep one state for all the matrices of one shape, with the first."""
    return all(e.part and e.stacked and e.part.region.shape[1:] == shape for e in entries)


def _stacked(step: Step, name: str, key: str) -> list[float]:
    """Each rank has the next few. Empty unless that leaves no more than padding over."""
    norms = [size for entry in _shards(step, name, key) for size in entry.stacked]
    members = len(_stacked_names(step, name))
    return [] if len(norms) < members or any(norms[members:]) else norms[:members]


def _stacked_names(step: Step, first: str) -> list[str]:
    """In the model's order, which is taken to be the stack's."""
    group, shape = step.groups[first][0], step.before.parts(first)[0].region.shape
    return [
        name
        for name, groups in step.groups.items()
        if groups[0] == group and step.before.parts(name)[0].region.shape == shape
    ]
