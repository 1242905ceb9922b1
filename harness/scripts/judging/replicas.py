"""Ranks that hold the same slice must hold the same values, and read different samples."""

import itertools

import torch

from harness.causes import as_cause
from harness.judge.tensors import distance, exact, holds, identical, norm
from harness.judge.trace import Figure
from harness.judge.verdict import CannotJudge
from harness.scripts.judging.sheet import Sheet
from harness.scripts.recording import Holding, Recording, Spread, Step

# Tensor-parallel ranks each compute a shared tensor's gradient, and kernels need not repeat.
ROUNDINGS = 16


def judge_replicas(run: Recording, sheet: Sheet) -> None:
    _require_data_parallelism(run.steps[0])
    if _note_own_averaging(run):
        sheet.note("the optimizer averages the ranks' gradients itself, so their mean was judged")
    _judge_frozen(run, sheet)
    for step in run.steps:
        skipping = [rank for rank, record in step.ranks.items() if record.is_skipped]
        if skipping and not step.is_skipped:
            cause = f"rank {skipping[0]} skipped the step, and others took it: "
            cause += "an overflow is not told to all ranks"
            sheet.add(step, holds("replicas", "", False, cause), skipping)
        for kind in ("weights", "gradient", "new weights"):
            if not _judge_alike(step, kind, run.eps, sheet):
                break
        _judge_working_weights(step, sheet)
    _judge_distinct_samples(run, sheet)


def replicas_agree(run: Recording) -> bool:
    """For a baseline, of which only the gradients are kept."""
    _note_own_averaging(run)
    return all(_judge_alike(step, "gradient", run.eps, Sheet()) for step in run.steps)


def _differing(spread: Spread, name: str) -> list[tuple[Holding, Holding]]:
    """Each with the first that holds the same slice."""
    return [
        (other, first)
        for first, *others in spread.of[name].values()
        for other in others
        if other.part.digest != first.part.digest and not first.part.is_summand
    ]


def _require_data_parallelism(step: Step) -> None:
    for name, regions in step.working[-1].of.items():
        if len({region.shape for region in regions}) > 1:
            raise CannotJudge(
                f"{name} has another shape on each rank: such sharding cannot be read"
            )
        for other, first in _differing(step.before, name) if name in step.before else ():
            is_replica = {other.rank, first.rank} <= set(step.replicas)
            if is_replica and _read_the_same(step, other.rank, first.rank):
                raise CannotJudge(
                    f"ranks {first.rank} and {other.rank} read the same samples with different "
                    f"weights in {name}. Model parallelism can be read only if it uses DTensor"
                )


def _note_own_averaging(run: Recording) -> bool:
    for step in run.taken:
        for name in step.gradients.of:
            is_own = step.stepped[name].optimizers[name].stock is None
            if is_own and _differing(step.gradients, name) and not _differing(step.after, name):
                step.averaged.add(name)
    moves = (s.after.parts(n) != s.before.parts(n) for s in run.taken for n in s.averaged)
    if not any(moves):
        for step in run.taken:
            step.averaged.clear()
    return any(step.averaged for step in run.taken)


def _judge_alike(step: Step, kind: str, eps: float, sheet: Sheet) -> bool:
    spread = {"weights": step.before, "gradient": step.gradients, "new weights": step.after}[kind]
    names = [n for n in spread.of if kind != "gradient" or n not in step.averaged]
    agree = True
    for name in names:
        if len(spread.ranks(name)) > len(spread.of[name]):
            sheet.add(step, Figure("replicas", name, 0.0))
        for other, first in _differing(spread, name):
            ours, theirs = step.blobs.values(other.part), step.blobs.values(first.part)
            are_alike = first.rank in step.openings[other.rank].process.alike_ranks
            allowance = ROUNDINGS * eps * norm(theirs) * are_alike
            error = 0.0 if identical(ours, theirs) else distance(ours, theirs)
            cause = _cause(step, kind, other.rank, first.rank)
            sheet.add(
                step,
                Figure("replicas", name, error, allowance, cause=as_cause(cause)),
                [other.rank],
            )
            agree &= error <= allowance
    return agree


def _judge_frozen(run: Recording, sheet: Sheet) -> None:
    trained = {name for step in run.steps for name in step.before.of}
    for step in (step for step in run.steps if step.number == 1 or step.resumes):
        for name in (step.working[-1].of.keys() & step.opening.first_names.values()) - trained:
            for other, first in _differing(step.working[-1], name):
                ours, theirs = ({name: step.blobs.values(each.part)} for each in (other, first))
                cause = _cause(step, "weights", other.rank, first.rank)
                sheet.add(step, exact("replicas", ours, theirs, cause)[0], [other.rank])


def _cause(step: Step, kind: str, rank: int, first: int) -> str:
    if kind == "gradient":
        factors = {step.openings[own].clip_factor for own in (rank, first)}
        how = "the ranks' gradients were not averaged, or not after the last micro-batch"
        if len(factors) > 1 and step.process.engines != ("DDP",):
            how = "the gradients were not averaged, or each rank clipped by a norm of its own"
        return f"rank {rank} steps with another gradient than rank {first}: {how}"
    if kind == "new weights":
        return f"rank {rank} makes another step of the same gradient than rank {first}"
    if step.number == 1:
        return f"rank {rank} starts from other weights than rank {first}: a seed for each rank?"
    return f"rank {rank} holds other weights than rank {first}" + " after the resume" * step.resumes


def _judge_working_weights(step: Step, sheet: Sheet) -> None:
    """One of the passes that were read must have computed with the optimizer's weights."""
    for name, first in step.opening.first_names.items():
        if first in step.before and name in step.working[-1]:
            readings = (_stale(step, working, name, first) for working in reversed(step.working))
            stale = min(readings, key=len)
            for rank, figure in stale:
                sheet.add(step, figure, [rank])
            if not stale:
                sheet.add(step, Figure("working weights", name, 0.0))


def _stale(step: Step, working: Spread, name: str, first: str) -> list[tuple[int, Figure]]:
    masters = step.before.of[first]
    found, whole = [], None
    for rank, part in itertools.chain(*working.of.get(name, {}).values()):
        if any(part.digest == each.part.digest for each in masters.get(part.region, ())):
            continue
        whole = step.before.whole(first) if whole is None else whole
        dtype: torch.dtype = part.read_as or part.dtype
        ours, master = step.blobs.values(part).to(dtype), part.region.of(whole).to(part.dtype)
        cause = "the forward pass computed with other weights than the optimizer holds"
        if step.number == 1 or step.resumes:
            cause += ", as when weights are loaded after an engine has made its master copy"
        (figure,) = exact("working weights", {name: ours}, {name: master.to(dtype)}, cause)
        found += [(rank, figure)] * bool(figure.error)
    return found


def _read_the_same(step: Step, rank: int, other: int) -> bool:
    ours, theirs = (
        sorted(
            each.digest for each in step.openings[own].passes if each.digest and not each.is_cleared
        )
        for own in (rank, other)
    )
    return bool(ours) and ours == theirs


def _judge_distinct_samples(run: Recording, sheet: Sheet) -> None:
    """Once may be chance, so it must go on to the end of a launch."""
    starts = [index for index, step in enumerate(run.steps) if step.resumes]
    for start, end in itertools.pairwise([0, *starts, len(run.steps)]):
        launch = run.steps[start:end]
        for first, rank in itertools.combinations(launch[0].replicas, 2):
            same = list(itertools.takewhile(lambda s: _read_the_same(s, rank, first), launch[::-1]))  # noqa: B023
            if len(same) >= min(2, len(launch)):
                cause = f"rank {rank} read the same samples as rank {first}"
                cause += " after the resume" if same[-1].resumes else ""
                cause += ": no distributed sampler, or one seed for all ranks"
                sheet.add(same[-1], holds("samples", "", False, cause), [rank])
    if len(run.steps[0].replicas) == 1:
        sheet.leave_out("whether replicas agree and read different samples", "as there is only one")
    elif not any(step.all_passes() for step in run.steps):
        sheet.leave_out("whether the ranks read different samples", "as none were seen")
