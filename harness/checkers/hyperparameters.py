"""Each parameter must be stepped with the baseline's learning rate and other settings."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from harness.causes import Cause
from harness.causes import scripts as causes
from harness.checkers.base import Checker, Compared, Context, Need, Result
from harness.events.recording import Recording
from harness.events.steps import Step
from harness.judge.trace import Figure, Fit

TOLERANCE = 1e-6  # one side may keep a setting in fp32
# These say how a step is computed or scheduled, and not what it is.
_KERNEL_SETTINGS = {"foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay"}
_SCHEDULE_SETTINGS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"}
_LAYOUT_SETTINGS = {"is_expert_parallel"}  # Megatron's
_IGNORED = _KERNEL_SETTINGS | _SCHEDULE_SETTINGS | _LAYOUT_SETTINGS | {"step", "name"}


class Hyperparameters(Checker):
    subject = "the hyperparameters"
    events = (Step,)
    needs = (Need.RECORDING, Need.BASELINE)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._baseline = context.baseline.run
        self._steps_taken = 0
        runs = (context.run, self._baseline)
        self._some_are_skipped = any(len(run.taken) < len(run.steps) for run in runs)

    def feed(self, step: Step) -> Iterator[Result]:
        if step.is_skipped:
            return
        # A schedule may count the steps that a loss scaler skipped, or may not. Either will do.
        same_number = self._baseline.steps[step.number - 1 : step.number]
        same_count = self._baseline.taken[self._steps_taken : self._steps_taken + 1]
        self._steps_taken += 1
        # Parameters of one group mostly get the same figures, so each case is worked out once.
        known: dict[tuple[int, ...], list[Figure]] = {}
        for name, groups in step.groups.items():
            partners = [other for other in (*same_number, *same_count) if name in other.groups]
            case = tuple(map(id, [*groups, *(other.groups[name][0] for other in partners)]))
            if case not in known:
                known[case] = self._best_figures(step, partners, name)
            for figure in known[case]:
                yield Compared(step.moment, figure._replace(tensor=name), step.before.ranks(name))

    def _best_figures(self, step: Step, partners: list[Step], name: str) -> list[Figure]:
        options = [list(_figures(step, other, name, self._baseline)) for other in partners]
        best = min(options, key=_count_faults, default=[])
        if len(partners) < 2 and self._some_are_skipped and _count_faults(best):
            return []  # the step that is missing may be the one that it matches
        return best


def _count_faults(figures: list[Figure]) -> int:
    return sum(not figure.passes for figure in figures)


def _figures(step: Step, other: Step, name: str, baseline: Recording) -> Iterator[Figure]:
    ours, theirs = step.groups[name][0], other.groups[name][0]
    expected = _numbers_in(theirs.settings)
    our_class, their_class = ours.optimizer.torch_class, theirs.optimizer.torch_class
    # Adam and AdamW differ only in how they decay the weights.
    is_moot = {our_class, their_class} == {"Adam", "AdamW"} and not expected.get("weight_decay")
    if our_class and their_class and our_class != their_class and not is_moot:
        cause = causes.other_optimizer(our_class, their_class)
        yield Figure("hyperparameters", name, 1.0, cause=cause)
    ignored = _IGNORED | ours.changed_by_step | theirs.changed_by_step
    on_any_rank = {item for g in step.groups[name] for item in _numbers_in(g.settings).items()}
    for key, value in sorted(on_any_rank):
        if key not in expected or key.partition("[")[0] in ignored:
            continue
        error, allowance = abs(value - expected[key]), TOLERANCE * abs(expected[key])
        why = None
        if key == "lr" and not error <= allowance:
            why = _why_another_rate(step, value, expected[key], name, baseline)
        if key == "lr" or error:
            yield Figure(
                quantity="learning rate" if key == "lr" else "hyperparameters",
                tensor=name,
                error=error,
                allowance=allowance,
                cause=causes.other_setting(key, value, expected[key], why),
                fit=Fit.of_numbers(value, expected[key]),
            )


def _numbers_in(settings: Mapping[str, Any]) -> dict[str, float]:
    """A setting such as `betas` gives `betas[0]` and `betas[1]`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, list | tuple):
            flat |= {f"{key}[{index}]": item for index, item in enumerate(value)}
        else:
            flat[key] = value
    return {key: float(value) for key, value in flat.items() if isinstance(value, int | float)}


def _why_another_rate(
    step: Step, rate: float, expected: float, name: str, baseline: Recording
) -> Cause:
    schedule = [s.groups[name][0].settings.get("lr") for s in baseline.taken if name in s.groups]

    def is_the_rate_of_step(number: int) -> bool:
        scheduled = schedule[number - 1] if 0 < number <= len(schedule) else None
        return scheduled is not None and math.isclose(rate, scheduled, rel_tol=TOLERANCE)

    was_resumed = step.process.first_step > 1
    if was_resumed and is_the_rate_of_step(step.number - step.process.first_step + 1):
        return causes.schedule_restarted()
    ranks, micro_batches = len(step.ranks), len(step.micro_batches(step.data_ranks[0]))
    paces = {"rank": ranks, "micro-batch": micro_batches}
    if ranks > 1 and micro_batches > 1:
        paces["micro-batch of each rank"] = ranks * micro_batches
    units = tuple(
        unit
        for unit, pace in paces.items()
        if pace > 1 and is_the_rate_of_step(1 + (step.number - 1) * pace)
    )
    if units and step.number > 1:
        return causes.schedule_too_fast(units)
    if ranks > 1 and math.isclose(rate, ranks * expected, rel_tol=TOLERANCE):
        return causes.rate_times_ranks()
    for offset in (-1, 1):
        if is_the_rate_of_step(step.number + offset):
            return causes.schedule_shifted(offset, after_resume=was_resumed)
    return causes.other_schedule(after_resume=was_resumed)
