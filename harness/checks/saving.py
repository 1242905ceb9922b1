"""Saves and loads by the engine's own means, and judges each part of the state apart."""

import contextlib
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from harness.checks.bench import Bench, NothingMoreToLearn
from harness.checks.plain_torch import save_as_plain_torch
from harness.checks.training import INITIAL_LOSS_SCALE, Training, copied, training
from harness.checks.unwritten_memory import unwritten_memory_as_nan
from harness.engines.protocol import Tensors
from harness.judge.saved import any_rank_figures, saved_model_figures
from harness.judge.snapshot import Snapshot
from harness.judge.tensors import exact, holds
from harness.judge.trace import Moment

SAVED_AFTER = 2
# The scale grows only after the save, so a lost count of clean steps shows.
GROWTH_INTERVAL = 3
# Within an attempt's scratch folder.
CHECKPOINT, PLAIN_CHECKPOINT, HANDOVER = "checkpoint", "plain.pt", "handover.pickle"


class Save(NamedTuple):
    state: Snapshot
    buffers_by_rank: list[Tensors]
    kept: dict[str, Any]
    scheduler: dict[str, Any] | None


class Handover(NamedTuple):
    """What a run that takes the checkpoint over is held to."""

    saved: Save
    loaded: Snapshot  # by the same ranks, before anything was restored by hand

    @classmethod
    def read(cls, folder: Path) -> "Handover":
        return pickle.loads((folder / HANDOVER).read_bytes())


def other_training(bench: Bench) -> contextlib.AbstractContextManager[Training]:
    """Nothing that this engine starts with can pass for something that it loaded."""
    seed, loss_scale = bench.case.seed + 1, INITIAL_LOSS_SCALE / 16
    return training(bench, growth_interval=GROWTH_INTERVAL, seed=seed, loss_scale=loss_scale)


def save(run: Training, state: Snapshot) -> Save:
    engine, folder = run.engine, run.bench.scratch / CHECKPOINT
    folder.mkdir(parents=True, exist_ok=True)
    kept = engine.set_aside()
    scheduler = None if engine.scheduler is None else engine.scheduler.state_dict()
    with unwritten_memory_as_nan():
        engine.save(folder)
    buffers_by_rank: list[Any] = [None] * run.bench.env.world_size
    dist.all_gather_object(buffers_by_rank, state.buffers)  # which waits for every rank's files
    if run.bench.env.rank == 0:
        _examine_files(run, state, buffers_by_rank)
    return Save(state, buffers_by_rank, kept, scheduler)


def _examine_files(run: Training, saved: Snapshot, buffers_by_rank: list[Tensors]) -> None:
    bench = run.bench
    checkpoint = run.engine.read_checkpoint(bench.scratch / CHECKPOINT)
    plain = bench.model.build(bench.case.seed + 2)
    names = list(plain.state_dict())
    figures = saved_model_figures(
        copied(checkpoint.model), names, saved, run.layout, buffers_by_rank, run.recipe.weights_of
    )
    if checkpoint.optimizer is None:
        bench.trace.notes.append("the saved optimizer state was checked by resuming from it only")
    else:
        moments, steps = run.sorted_state(checkpoint.optimizer)
        cause = "the file does not hold the engine's live state"
        figures += exact("saved step", steps, saved.steps, cause)
        for key, expected in saved.moments.items():
            figures += exact("saved moments", moments[key], expected, cause)
    bench.trace.figures.append((Moment(SAVED_AFTER, "saving"), figures))
    # Files that are wrong in themselves would say nothing of the engine's loading.
    if bench.case.resume == "torch" and not any(figure.error for figure in figures):
        file = bench.scratch / PLAIN_CHECKPOINT
        save_as_plain_torch(checkpoint, plain, run.plan, saved.schedule_position, file)


def load(run: Training, saved: Save) -> None:
    with unwritten_memory_as_nan():
        run.engine.load(run.bench.scratch / CHECKPOINT)
    moment = Moment(SAVED_AFTER, "loading")
    loaded = run.snapshot(moment)
    _restore_what_was_lost(run, moment, loaded, saved)
    # Not before: a load that leaves no way to go on would leave the second leg none either.
    if run.bench.case.transferred and run.bench.env.rank == 0:
        handover = Handover(saved._replace(kept={}), loaded)
        (run.bench.scratch / HANDOVER).write_bytes(pickle.dumps(handover))


def _restore_what_was_lost(run: Training, moment: Moment, state: Snapshot, saved: Save) -> None:
    trace, loaded, wanted = run.bench.trace, state.parts(), saved.state.parts()
    # A checkpoint holds one rank's buffers, as DDP's does. Each rank gets its own back by hand.
    figures = any_rank_figures(
        "restored buffers",
        loaded.pop("buffers"),
        saved.state.buffers,
        saved.buffers_by_rank,
        "the checkpoint lost the buffers",
    )
    for name, buffer in run.engine.buffers().items():
        buffer.copy_(saved.state.buffers[name])

    stranded = []
    for part, tensors in loaded.items():
        cause = f"the checkpoint lost the {part}"
        restored = exact(f"restored {part}", tensors, wanted[part], cause)
        if part in ("masters", "moments"):
            restored += [
                holds(f"restored {part}", name, tensors[name].dtype == was.dtype, "another dtype")
                for name, was in wanted[part].items()
            ]
        figures += restored
        if run.on_any_rank(any(figure.error for figure in restored)):
            if part in saved.kept:
                with torch.no_grad():
                    run.engine.put_back(part, saved.kept[part])
            else:
                stranded.append(part)
    trace.figures.append((moment, figures))
    if stranded:
        trace.notes.append(f"not resumed: no way to restore by hand the {', '.join(stranded)}")
        raise NothingMoreToLearn
