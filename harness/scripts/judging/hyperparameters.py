"""Each parameter must be stepped with the baseline's learning rate and other settings."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from harness.causes import as_cause
from harness.judge.tensors import holds
from harness.judge.trace import Figure, Fit
from harness.scripts.judging.sheet import Sheet
from harness.scripts.recording import Recording, Step

# One side may keep a setting in fp32.
TOLERANCE = 1e-6
# How a step is computed, and not what.
_NO_MATTER = {
    *("foreach", "fused", "capturable", "differentiable", "initial_lr", "step", "name"),
    *("decoupled_weight_decay", "max_lr", "min_lr", "base_momentum", "max_momentum"),
}


def judge_hyperparameters(run: Recording, baseline: Recording, sheet: Sheet) -> None:
    there = {step.number: step for step in baseline.taken}
    for count, step in enumerate(run.taken):
        # A schedule may count the steps that were skipped, or may not.
        partners = [there.get(step.number), *baseline.taken[count : count + 1]]
        for name in step.stepped:
            others = [other for other in partners if other and name in other.stepped]
            comparisons = [list(_figures(step, other, name, baseline)) for other in others]
            if len(others) < 2 and (len(run.taken), len(there)) != (
                len(run.steps),
                len(baseline.steps),
            ):
                comparisons = [own for own in comparisons if not _faults(own)]
            for figure in min(comparisons, key=_faults, default=[]):
                sheet.add(step, figure, step.before.ranks(name) * _faults([figure]))


def _faults(figures: list[Figure]) -> int:
    return sum(not figure.error <= figure.allowance for figure in figures)


def _figures(step: Step, other: Step, name: str, baseline: Recording) -> Iterator[Figure]:
    record, theirs = step.stepped[name], other.stepped[name]
    wanted = _flat(theirs.settings[name])
    kinds = record.optimizers[name].stock, theirs.optimizers[name].stock
    is_moot = set(kinds) == {"Adam", "AdamW"} and not wanted.get("weight_decay")
    if all(kinds) and kinds[0] != kinds[1] and not is_moot:
        cause = f"it steps as {kinds[0]} does, and the baseline as {kinds[1]}"
        yield holds("hyperparameters", name, False, cause)
    own_doing = _NO_MATTER | record.self_set | theirs.self_set
    every_ranks = {
        tuple(_flat(r.settings[name]).items()) for r in step.ranks.values() if name in r.settings
    }
    for key, value in sorted({item for items in every_ranks for item in items}):
        if key in wanted and key.partition("[")[0] not in own_doing:
            error, allowance = abs(value - wanted[key]), TOLERANCE * abs(wanted[key])
            cause = f"{key} is {value:.6g}, and the baseline's {wanted[key]:.6g}"
            if key == "lr" and not error <= allowance:
                cause += _why(step, value, wanted[key], name, baseline)
            quantity = "learning rate" if key == "lr" else "hyperparameters"
            if key == "lr" or error:
                yield Figure(
                    quantity,
                    name,
                    error,
                    allowance,
                    cause=as_cause(cause),
                    fit=Fit.of_numbers(value, wanted[key]),
                )


def _flat(settings: Mapping[str, Any]) -> dict[str, float]:
    flat: dict[str, float] = {}
    for key, value in settings.items():
        items = (
            {f"{key}[{i}]": v for i, v in enumerate(value)}
            if isinstance(value, tuple)
            else {key: value}
        )
        flat |= {k: float(v) for k, v in items.items() if isinstance(v, bool | int | float)}
    return flat


def _why(step: Step, rate: float, wanted: float, name: str, baseline: Recording) -> str:
    rates = [s.stepped[name].settings[name].get("lr") for s in baseline.taken if name in s.stepped]

    def is_that_of(number: int) -> bool:
        known = rates[number - 1] if 0 < number <= len(rates) else None
        return known is not None and math.isclose(rate, known, rel_tol=TOLERANCE)

    ranks, micro_batches = len(step.ranks), len(step.passes(step.replicas[0]))
    was_resumed = step.process.first_step > 1
    if was_resumed and is_that_of(step.number - step.process.first_step + 1):
        return ": the schedule starts again after the resume"
    paces = [
        (ranks, "rank"),
        (micro_batches, "micro-batch"),
        (ranks * micro_batches * (ranks > 1 < micro_batches), "micro-batch of each rank"),
    ]
    fitting = [
        unit for pace, unit in paces if pace > 1 and is_that_of(1 + (step.number - 1) * pace)
    ]
    if fitting and step.number > 1:
        return f": the scheduler steps once for each {' or each '.join(fitting)}"
    if ranks > 1 and math.isclose(rate, ranks * wanted, rel_tol=TOLERANCE):
        return ": it is multiplied by the number of ranks"
    for offset, words in ((-1, "behind"), (1, "ahead")):
        if is_that_of(step.number + offset):
            return f": the schedule is a step {words}" + " after the resume" * was_resumed
    return ": the schedule is another" + " after the resume" * was_resumed
