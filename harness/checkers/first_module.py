"""Names the module in which a script's wrong gradient begins. It decides nothing.

Each kind of fault leaves its own pattern in the modules, taken in the order in which they ran:

    a wrong forward pass             spoils the outputs from there on, and so every gradient
    a wrong backward pass            spoils the gradients of the modules before it, and not its own
    a wrong reduction of one weight  spoils that weight's gradient alone

`check` has every activation to go by. Here there are only the `Sums` of each module's output and of
its gradient. Their means do not depend on how samples, sequences or features are spread over ranks.
Means that match show that a tensor is right. Means that differ prove less, since ranks may hold
padding, or terms that are yet to be added. So a fault is sought just past the last match. Where
stages renumber their layers, a module may match any that has the same role in its layer.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from harness.events.records import ModuleRun, Sums, whole_name
from harness.events.steps import Step

# How far a mean may be off, in roundings: for errors that average out over the elements, and for
# those that do not, such as a rounded weight's.
RANDOM_ROUNDINGS, SHARED_ROUNDINGS = 16, 1 / 32
CLEARLY_OFF = 2  # as a multiple of that
LEAST_EPS = 1e-4  # the sums themselves are in fp32
# Shares of the modules before a fault that it spoils. The others lie on branches beside it, or hide
# it in their noise. Most is evidence by itself, and some is enough if the means agree with it.
MOST, SOME = 0.6, 0.25

WRONG_OUTPUT = "its output is the first that is not the baseline's"
WRONG_BACKWARD = "its backward pass is the last that is given the right gradient"
IN_CLIPPING = "no module stands out: the gradients go wrong as they are clipped"
_REDUCTION = "at how gradients are reduced and scaled"
EVERYWHERE = f"no module stands out: look at the loss, and {_REDUCTION}"


class FirstModule(NamedTuple):
    name: str  # empty for the model itself
    fault: str


def first_module(
    ours: Step, theirs: Step, wrong: Collection[str], trained: Collection[str], is_first_step: bool
) -> FirstModule:
    """`ours` and `theirs` are the runs' first steps, in which modules are watched.

    `wrong` names those of `trained` whose gradient is. If that is in a later step, the first steps
    give only the order.
    """
    reference, other = _reference_first(ours, theirs)
    order = _Order(reference, trained)
    spoiled = [name for name in order.owners if any(t in wrong for t in order.tensors[name])]
    if not spoiled:
        return FirstModule("", EVERYWHERE)
    last = spoiled[-1]
    means = _Means(reference, other if is_first_step else [], max(ours.eps, theirs.eps, LEAST_EPS))
    earlier = order.owners[: order.owners.index(last)]
    spoiled_earlier = sum(any(t in wrong for t in order.main_tensors(name)) for name in earlier)
    share = spoiled_earlier / len(earlier) if earlier else 1.0
    is_at_the_end = last == order.owners[-1]
    spoils_all = is_at_the_end and share >= MOST

    if (
        share >= SOME
        and (name := means.first_wrong_output(only_if_clear=not spoils_all)) is not None
    ):
        return FirstModule(name, WRONG_OUTPUT)
    if spoils_all and earlier:
        return FirstModule("", EVERYWHERE)
    if not is_at_the_end:
        start = order.owners[0]
        reaches_the_start = earlier and start in spoiled and not means.has_right_gradient(start)
        is_given_a_wrong_one = means.has_wrong_gradient(last)
        if (is_given_a_wrong_one and share >= SOME) or (reaches_the_start and share >= MOST):
            return FirstModule(_backward_fault(last, order, means), WRONG_BACKWARD)
    return _in_the_weights(last, others=len(spoiled) - 1)


def in_running_order(ours: Step, theirs: Step, tensors: Collection[str]) -> list[str]:
    order = _Order(_reference_first(ours, theirs)[0], tensors)
    return [tensor for name in order.owners for tensor in order.tensors[name]]


def _reference_first(ours: Step, theirs: Step) -> tuple[list[ModuleRun], list[ModuleRun]]:
    """The command with fewer stages gives the names, as stages may have names of their own."""
    if _stages(theirs) > _stages(ours):
        return modules_of(ours), modules_of(theirs)
    return modules_of(theirs), modules_of(ours)


def last_to_differ(step: Step, unequal: Collection[str]) -> FirstModule:
    """Without a baseline, it is known only whose replicas have different gradients."""
    order = _Order(modules_of(step), unequal)
    fault = "the backward pass reaches it first of the modules whose replicas' gradients differ"
    return FirstModule(order.owners[-1], fault)


def _in_the_weights(name: str, others: int) -> FirstModule:
    if not others:
        return FirstModule(name, "its weights' gradient is wrong, and no other module's")
    more = "1 more module" if others == 1 else f"{others} more modules"
    return FirstModule(name, f"its weights' gradient is wrong, as in {more}: look {_REDUCTION}")


def _backward_fault(last_spoiled: str, order: "_Order", means: "_Means") -> str:
    """The first module from that one on which was still given the right gradient."""
    spared = order.owners[order.owners.index(last_spoiled) + 1]
    between = order.names[order.names.index(last_spoiled) : order.names.index(spared)]
    name = next((name for name in between if means.has_right_gradient(name)), spared)
    # The gradients of several readers of one tensor are added before anything sees them.
    if name == spared and name in order.runs and order.runs[name].shares_input:
        return _parent(name) or name
    return name


def modules_of(step: Step) -> list[ModuleRun]:
    """Stage by stage, in the order in which their calls ended, with the sums of all ranks."""
    by_module: defaultdict[tuple[int, str], list[ModuleRun]] = defaultdict(list)
    for rank, began in step.began.items():
        for run in began.modules:
            by_module[step.topology.place(rank).pipeline, run.name].append(run)
    return [
        ModuleRun(
            name=runs[0].name,
            kind=runs[0].kind,
            shares_input=runs[0].shares_input,
            output=_total(run.output for run in runs),
            output_gradient=_total(run.output_gradient for run in runs),
        )
        for _, runs in sorted(by_module.items(), key=lambda item: item[0][0])
    ]


def _total(by_rank: Iterable[Sums | None]) -> Sums | None:
    distinct = {sums for sums in by_rank if sums}  # replicas count once
    return Sums(*map(sum, zip(*distinct, strict=True))) if distinct else None


def _stages(step: Step) -> int:
    return max(len(groups.pipeline) for groups in step.topology.groups.values())


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def module_of(tensor: str) -> str:
    return _parent(whole_name(tensor))


def is_a_norm(name: str, kind: str) -> bool:
    return bool(re.search(r"norm|^ln(_|\d|$)", f"{name.rpartition('.')[2]} {kind}", re.IGNORECASE))


class _Order:
    """The modules in the order in which they ran, and those of them that own trained tensors."""

    def __init__(self, modules: list[ModuleRun], trained: Iterable[str]) -> None:
        self.tensors: defaultdict[str, list[str]] = defaultdict(list)
        for tensor in trained:
            self.tensors[module_of(tensor)].append(tensor)
        self.runs = {run.name: run for run in modules}
        self.names = list(self.runs)
        if not _has_unique_names(modules) or not self.runs.keys() & self.tensors.keys() - {""}:
            # It was compiled, or its stages renumber their layers. The order of definition must do.
            self.runs, self.names = {}, []
        elif "" in self.runs:  # each stage's ends before the next stage begins
            self.names.append(self.names.pop(self.names.index("")))
        for name in self.tensors:
            if name not in self.names:
                self.names.insert(self._place_of_unseen(name), name)
        # A module's call ends after its children's, but its own tensors are often used first.
        self.owners = [name for name in self.names if name in self.tensors]
        for name in list(self.owners):
            children = [o for o in self.owners if o.startswith(f"{name}." if name else "")]
            if children and children[0] != name:
                self.owners.remove(name)
                self.owners.insert(self.owners.index(children[0]), name)

    def _place_of_unseen(self, name: str) -> int:
        """A module that is never called, or is compiled, ends just before the one around it."""
        while name and name not in self.runs:
            name = _parent(name)
        return self.names.index(name) if name in self.runs else len(self.names)

    def main_tensors(self, name: str) -> list[str]:
        """Some biases have no gradient but rounding, which nothing can spoil."""
        tensors = self.tensors[name]
        return [tensor for tensor in tensors if "bias" not in tensor.rpartition(".")[2]] or tensors


class _Means:
    """Which of one command's modules have their match among the other's."""

    def __init__(self, reference: list[ModuleRun], other: list[ModuleRun], eps: float) -> None:
        self._reference, self._other, self._eps = reference, other, eps
        has_one_naming = _has_unique_names(reference) and _has_unique_names(other)
        self._namesakes = {run.name: run for run in other if run.name and has_one_naming}
        self._gradient_scale = self._scale_nearest_the_loss()

    def _counterparts(self, run: ModuleRun) -> list[ModuleRun]:
        """Those of the other command's modules that could be this one."""
        if run.name in self._namesakes:
            return [self._namesakes[run.name]]
        alike = [other for other in self._other if _role(other.name) == _role(run.name)]
        return alike or [other for other in self._other if other.kind == run.kind]

    def first_wrong_output(self, only_if_clear: bool) -> str | None:
        """It is clear if a module of the same name put out as many elements, and other ones."""
        past_the_last_match: str | None = None
        for run in self._reference:
            outputs = [other.output for other in self._counterparts(run) if other.output]
            if not (outputs and run.output and _is_usable(run.output)):
                continue
            roundings = min(self._roundings(output, run.output) for output in outputs)
            copies = [output.elements / run.output.elements for output in outputs]
            if roundings <= 1:
                # Whatever a norm is given, its output has much the same means.
                if not is_a_norm(run.name, run.kind):
                    past_the_last_match = None
            elif run.name in self._namesakes and copies == [1] and roundings > CLEARLY_OFF:
                return past_the_last_match or run.name
            elif past_the_last_match is None and any(count.is_integer() for count in copies):
                past_the_last_match = run.name
        return None if only_if_clear else past_the_last_match

    def has_right_gradient(self, name: str) -> bool:
        """Whether that of a module's output is known to be right."""
        return any(roundings <= 1 for roundings, _ in self._gradient_errors(name))

    def has_wrong_gradient(self, name: str) -> bool:
        """Whether it is known to be wrong, which takes a module of the same name to show."""
        errors = self._gradient_errors(name)
        return name in self._namesakes and any(off > 1 and is_whole for off, is_whole in errors)

    def _gradient_errors(self, name: str) -> list[tuple[float, bool]]:
        """Of each counterpart: how far off it is, and whether it has whole copies of the tensor."""
        run = next((run for run in self._reference if run.name == name), None)
        if run is None or self._gradient_scale is None:
            return []
        return [
            (
                self._roundings(actual, expected, self._gradient_scale),
                actual.elements % expected.elements == 0,
            )
            for actual, expected in self._gradients_of(run)
        ]

    def _gradients_of(self, run: ModuleRun) -> list[tuple[Sums, Sums]]:
        """Each counterpart's, beside its own."""
        pairs = ((other.output_gradient, run.output_gradient) for other in self._counterparts(run))
        return [(a, b) for a, b in pairs if a and b and _is_usable(a) and _is_usable(b)]

    def _scale_nearest_the_loss(self) -> float | None:
        """A rank's loss is a multiple of its share of the whole: by its ranks, or a loss scale."""
        for run in reversed(self._reference):
            fits = []
            for actual, expected in self._gradients_of(run):
                scale = _root_mean_square(actual) / _root_mean_square(expected)
                fits.append((self._roundings(actual, expected, scale), scale))
            if fits and min(fits)[0] <= 1:
                return min(fits)[1]
        return None

    def _roundings(self, actual: Sums, expected: Sums, scale: float = 1.0) -> float:
        """How far the means are apart, as a multiple of what rounding explains."""
        if not math.isfinite(actual.squares):
            return math.inf
        unit = _root_mean_square(expected)
        gap = math.dist(_means(actual, unit * scale), _means(expected, unit))
        roundings = RANDOM_ROUNDINGS / math.sqrt(expected.elements) + SHARED_ROUNDINGS
        return gap / (roundings * self._eps)


def _role(name: str) -> str:
    """What a module's name is in whichever layer."""
    return next((part for part in reversed(name.split(".")) if not part.isdigit()), "")


def _is_usable(sums: Sums) -> bool:
    return 0 < sums.squares < math.inf


def _has_unique_names(modules: list[ModuleRun]) -> bool:
    """Not so if stages renumber their layers."""
    names = [run.name for run in modules if run.name]
    return len(set(names)) == len(names)


def _root_mean_square(sums: Sums) -> float:
    return math.sqrt(sums.squares / sums.elements)


def _means(sums: Sums, unit: float) -> list[float]:
    totals = (sums.values / unit, sums.sizes / unit)
    totals_of_squares = (sums.squares / unit**2 / 2, sums.signed_squares / unit**2 / 2)
    return [total / sums.elements for total in (*totals, *totals_of_squares)]
