"""Saves and loads by the engine's own means, and judges each part of the state apart."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness.causes.checkpoints import (
    file_not_the_live_state,
    lost_by_checkpoint,
    restored_in_another_dtype,
)
from harness.collectives.joining import judged_on_rank_0
from harness.collectives.messages import from_all_ranks, on_any_rank
from harness.engines.reader import OptimizerState, Tensors
from harness.judge.holders import Holders, Spread
from harness.judge.saved import any_rank_figures, saved_model_figures
from harness.judge.slices import Region
from harness.judge.snapshot import Snapshot
from harness.judge.tensors import copied, exact, holds
from harness.judge.trace import Figure, Moment
from harness.judge.verdict import CannotJudge
from harness.reference.context import NothingMoreToLearn, RankContext
from harness.training.engine_run import INITIAL_LOSS_SCALE, EngineRun, training
from harness.training.live_state import sort_state
from harness.training.plain_torch import save_as_plain_torch
from harness.training.surprises import missing_part
from harness.workload.user_files import described

SAVED_AFTER = 2
# The scale grows only after the save, so a lost count of clean steps shows.
GROWTH_INTERVAL = 3
# Within an attempt's scratch folder.
CHECKPOINT, PLAIN_CHECKPOINT, HANDOVER = "checkpoint", "plain.pt", "handover.pt"


class Save(NamedTuple):
    state: Snapshot
    buffers_by_rank: list[Tensors]
    kept: dict[str, Any]
    scheduler: dict[str, Any] | None
    replayed: Any  # on rank 0, the state of the replay of a model's own optimizer
    missing: str | None = None  # what the files were expected to hold


class Handover(NamedTuple):
    """What a run that takes the checkpoint over is held to."""

    saved: Save  # without its weights and moments
    loaded: Snapshot  # whole: by the same ranks, before anything was restored by hand

    @classmethod
    def read(cls, folder: Path) -> "Handover":
        """Mapped, so that a rank reads only its own slices."""
        return torch.load(folder / HANDOVER, "cpu", weights_only=False, mmap=True)


def other_training(context: RankContext) -> contextlib.AbstractContextManager[EngineRun]:
    """Nothing that this engine starts with can pass for something that it loaded."""
    seed, loss_scale = context.case.seed + 1, INITIAL_LOSS_SCALE / 16
    return training(context, growth_interval=GROWTH_INTERVAL, seed=seed, loss_scale=loss_scale)


def save(run: EngineRun, state: Snapshot, replayed: Any) -> Save:
    engine, folder = run.engine, run.context.scratch / CHECKPOINT
    folder.mkdir(parents=True, exist_ok=True)
    kept = engine.reader.set_aside()
    scheduler = None if engine.scheduler is None else engine.scheduler.state_dict()
    with run.at_work(Moment(SAVED_AFTER, "saving")):
        engine.save(folder)
    buffers_by_rank = list(map(copied, from_all_ranks(state.buffers)))  # after every rank's files
    whole = _whole_on_rank_0(state)
    missing = _examine_files(run, whole, buffers_by_rank) if run.context.env.rank == 0 else None
    return Save(state, buffers_by_rank, kept, scheduler, replayed, from_all_ranks(missing)[0])


def _whole_on_rank_0(state: Snapshot) -> Snapshot:
    """In the parameters' own shapes."""
    holders = state.holders
    keys, steps = zip(*from_all_ranks(([*state.moments], state.steps)), strict=True)

    def whole(slices: Tensors) -> Tensors:
        joined = judged_on_rank_0(
            Spread(holders, {n: slices[n] for n in holders.judged if n in slices})
        )
        # Tensors that came in one message share its memory, which torch.save refuses.
        return {name: joined.pop(name).clone() for name in list(joined)}

    masters = whole(state.masters)
    return dataclasses.replace(
        state,
        holders=Holders(
            0, [{name: Region.whole(weight.shape) for name, weight in masters.items()}]
        ),
        masters=masters,
        moments={key: whole(state.moments.get(key, {})) for key in sorted(set().union(*keys))},
        steps=copied({name: count for own in reversed(steps) for name, count in own.items()}),
        other_state={},
    )


def _examine_files(run: EngineRun, saved: Snapshot, buffers_by_rank: list[Tensors]) -> str | None:
    """Returns what is missing. Only loading can tell whether it is lost or has moved."""
    context = run.context
    try:
        checkpoint = run.engine.read_checkpoint(context.scratch / CHECKPOINT)
    except Exception as error:
        if not (part := missing_part(error)):
            raise
        context.trace.doubts.append(f"the checkpoint could not be read: {part}")
        return part
    if checkpoint is None:
        context.trace.notes.append("the saved files were checked by resuming from them only")
        return None
    plain = context.model.build(context.case.seed + 2)
    names = list(plain.state_dict())
    figures = saved_model_figures(
        copied(checkpoint.model),
        names,
        saved.masters,
        run.layout,
        buffers_by_rank,
        run.recipe.weights_of,
    )
    if checkpoint.optimizer is None:
        context.trace.notes.append("the saved optimizer state was checked by resuming from it only")
    else:
        figures += _saved_state_figures(run, checkpoint.optimizer, saved)
    context.trace.figures.append((Moment(SAVED_AFTER, "saving"), figures))
    # Files that are wrong in themselves would say nothing of the engine's loading.
    if context.case.resume == "torch" and not any(figure.error for figure in figures):
        file = context.scratch / PLAIN_CHECKPOINT
        save_as_plain_torch(checkpoint, plain, run.plan, saved.schedule_position, file)
    return None


def _saved_state_figures(run: EngineRun, state: OptimizerState, live: Snapshot) -> list[Figure]:
    regions = {n: live.holders.own[n] for n in run.layout.trainable if n in live.masters}
    moments, steps, others = sort_state(state, regions, run.state_keys, run.recipe.optimizer_state)
    cause = file_not_the_live_state()
    figures = exact("saved step", steps, live.steps, cause)
    for key, tensors in live.moments.items():
        # What a model's own optimizer keeps in another shape is checked by resuming from it.
        flat = {
            n: t.flatten()
            for n, t in tensors.items()
            if run.state_keys or f"{n}.{key}" not in others
        }
        figures += exact("saved moments", moments.get(key, {}), flat, cause)
    return figures


def load(run: EngineRun, saved: Save) -> None:
    moment, hands_over = Moment(SAVED_AFTER, "loading"), run.context.case.transferred
    try:
        with run.at_work(moment):
            run.engine.load(run.context.scratch / CHECKPOINT)
    except Exception as error:
        if not saved.missing:
            raise
        raise CannotJudge(
            f"{run.context.case.engine} saved a checkpoint that lacks a part ({saved.missing}), "
            f"and cannot load it: {described(error)}"
        ) from None
    loaded = run.snapshot(moment) if hands_over else run.view(moment)
    _restore_what_was_lost(run, moment, loaded, saved)
    # Not before: a load that leaves no way to go on would leave the second leg none either.
    if hands_over:
        counters = dataclasses.replace(saved.state, masters={}, moments={})
        handover = Handover(saved._replace(state=counters, kept={}), _whole_on_rank_0(loaded))
        if run.context.env.rank == 0:
            torch.save(handover, run.context.scratch / HANDOVER)


def _restore_what_was_lost(run: EngineRun, moment: Moment, state: Snapshot, saved: Save) -> None:
    trace, loaded, wanted = run.context.trace, state.parts(), saved.state.parts()
    by_part = run.state_figures(moment, state, saved.state, "restored", lost_by_checkpoint)
    for part in ("masters", "moments"):
        by_part[part] += [
            holds(
                f"restored {part}",
                name,
                loaded[part][name].dtype == was.dtype,
                restored_in_another_dtype(),
            )
            for name, was in wanted[part].items()
            if name in loaded[part]
        ]
    # A checkpoint holds one rank's buffers, as DDP's does. Each rank gets its own back by hand.
    del by_part["buffers"]
    figures = any_rank_figures(
        "restored buffers",
        state.buffers,
        saved.state.buffers,
        saved.buffers_by_rank,
        lost_by_checkpoint("buffers"),
    )
    for name, buffer in run.engine.reader.buffers().items():
        buffer.copy_(saved.state.buffers[name])

    stranded = []
    for part, restored in by_part.items():
        figures += restored
        if on_any_rank(any(figure.error for figure in restored)):
            if part == "scheduler":
                run.engine.scheduler.load_state_dict(saved.scheduler)
            elif part in saved.kept:
                with torch.no_grad():
                    run.engine.reader.put_back(part, saved.kept[part])
            else:
                stranded.append(part)
    trace.figures.append((moment, figures))
    if stranded:
        trace.notes.append(f"not resumed: no way to restore by hand the {', '.join(stranded)}")
        raise NothingMoreToLearn
