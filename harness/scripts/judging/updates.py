"""The update must be what the script's optimizer, unsharded, makes of the same gradient."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from harness.causes import as_cause
from harness.causes.updates import another_step
from harness.judge.tensors import all_finite, exact, holds
from harness.judge.unsharded import UnshardedReplay, WholeStep
from harness.judge.verdict import CannotJudge, shortlist
from harness.scripts.judging.rebuilding import Rebuilt
from harness.scripts.judging.sheet import Sheet
from harness.scripts.recording import Recording, Step
from harness.scripts.records import LOOSE, model_of

# torch's optimizers step each tensor by itself, so a few at a time will do.
ELEMENTS_AT_A_TIME = 2**23


def judge_updates(
    run: Recording, baseline: Recording | None, new_state: set[tuple[int, str]], sheet: Sheet
) -> None:
    """`new_state` has the steps at which the script means to change a parameter's state."""
    _judge_left_out(run, baseline, sheet)
    is_sharp = False
    for names in _units(run):
        rebuilt = Rebuilt(run, baseline, names)
        try:
            is_sharp |= _replay(run, rebuilt, new_state, sheet)
        except Exception as error:  # the script's own code runs here
            is_distributed = (baseline or run).steps[0].process.ranks > 1
            advice = ": give a baseline of one process" if is_distributed else ""
            problem = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            sheet.doubt(f"{rebuilt.name} cannot be replayed unsharded ({problem}){advice}")
            return
    sheet.require("update", (name for step in run.taken for name in step.gradients.of))
    if not is_sharp and not sheet.has_doubts and not sheet.has_fault_in("update"):
        why = "as the steps are too small to tell from rounding"
        sheet.leave_out("the update", why) if baseline else sheet.doubt(
            f"nothing can be said, {why}"
        )


def _judge_left_out(run: Recording, baseline: Recording | None, sheet: Sheet) -> None:
    """What has a gradient must be in some optimizer."""
    held = {name for step in run.steps for name in step.before.of}
    held_there = {name for step in baseline.steps for name in step.before.of} if baseline else None
    for step in run.taken:
        idle = sorted(set().union(*(own.with_gradient for own in step.openings.values())) - held)
        if idle and any(model_of(name).startswith(LOOSE) for name in step.gradients.of):
            raise CannotJudge(
                "the optimizer steps copies of the model's parameters, which cannot be read"
            )
        has_strays = any(record.strays for record in step.ranks.values())
        cause = "they have a gradient and never move: no optimizer holds them"
        if has_strays:
            cause = (
                "they have a gradient and never move: the optimizer holds other tensors, "
                "as when it is built before the model is wrapped"
            )
        for name in idle:
            is_meant = (
                name not in held_there if held_there is not None else _is_of_a_teacher(name, held)
            )
            if is_meant and not has_strays:
                sheet.note(f"no optimizer holds {shortlist(tuple(idle))}, which have a gradient")
            else:
                sheet.add(step, holds("update", name, False, cause), step.ranks)


def _is_of_a_teacher(name: str, held: set[str]) -> bool:
    """Of a model that is not trained at all, beside one that is."""
    return bool(held) and model_of(name) not in map(model_of, held)


def _units(run: Recording) -> Iterator[list[str]]:
    """The parameters that are replayed together."""
    by_optimizer: defaultdict[tuple[int, str, bool], dict[str, int]] = defaultdict(dict)
    for step in run.taken:
        for name, record in step.stepped.items():
            number, kind, _, stock, *_ = record.optimizers[name]
            size = math.prod(record.before[name].region.shape)
            by_optimizer[number, kind, bool(stock)][name] = size
    for (*_, is_stock), sizes in by_optimizer.items():
        names, elements = [], 0
        for name, size in sizes.items():
            names.append(name)
            if is_stock and (elements := elements + size) >= ELEMENTS_AT_A_TIME:
                yield names
                names, elements = [], 0
        if names:
            yield names


def _replay(
    run: Recording, rebuilt: Rebuilt, new_state: set[tuple[int, str]], sheet: Sheet
) -> bool:
    """Returns whether a missing step would have shown."""
    replay, is_sharp = UnshardedReplay(rebuilt.build, lambda _: None), False
    started: set[str] = set()
    for step in run.taken:
        if not (names := [name for name in rebuilt.names if rebuilt.steps_in(step, name)]):
            continue
        whole = _whole_step(step, names, rebuilt)
        if not all_finite(whole.gradients.values()):
            sheet.doubt(f"at step {step.number} the optimizer was given an inf or a NaN")
            break
        rebuilt.go_to(step, [n for n in names if n not in started or (step.number, n) in new_state])
        started.update(names)
        figures, premise = replay.judge(whole, rebuilt.device)
        is_sharp |= premise.error < premise.allowance
        for figure in figures:
            known = rebuilt.kernel_rounding(figure.tensor) * figure.size
            figure = figure._replace(allowance=figure.allowance + known)
            fails = not figure.error <= figure.bound
            if figure.cause == another_step():
                figure = figure._replace(
                    cause=as_cause(_another_step(step, figure.tensor, rebuilt))
                )
            sheet.add(step, figure, step.before.ranks(figure.tensor) * fails)
        resting = {name: whole.before[name] for name in names if name not in whole.gradients}
        for figure in exact("update", whole.after, resting, "they moved without a gradient"):
            sheet.add(step, figure, step.before.ranks(figure.tensor) * bool(figure.error))
    return is_sharp


def _whole_step(step: Step, names: Sequence[str], rebuilt: Rebuilt) -> WholeStep:
    before = {n: (step if n in names else rebuilt.firsts[n]).before.whole(n) for n in rebuilt.names}
    gradients: dict[str, torch.Tensor] = {}
    for name in names:
        if (gradient := step.gradient(name)) is not None:
            gradients[name] = gradient
    return WholeStep(
        before=before,
        gradients=gradients,
        after={name: step.after.whole(name) for name in names},
        schedule_position=0,
        given_shards={n: s for n in names if (s := step.stepped[n].shards.get(n))},
        is_split=rebuilt.is_own or any(len(step.before.of[name]) > 1 for name in names),
    )


def _another_step(step: Step, name: str, rebuilt: Rebuilt) -> str:
    cause = f"{rebuilt.name} makes another step of the same gradient when it runs unsharded"
    is_sharded = rebuilt.is_own and len(step.before.of[name]) > 1
    return cause + ": it may take each rank's shard for the whole tensor" * is_sharded
