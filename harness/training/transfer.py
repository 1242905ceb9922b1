"""The second leg: loading through plain torch, the weights alone, or on other ranks.

The data and the order of summation are not the saved run's, so the steps that follow are held to
the truth, and not to that run bit for bit.
"""

import dataclasses
from pathlib import Path

from harness.case import Case
from harness.causes.checkpoints import (
    other_world_size_loads_otherwise,
    torch_checkpoint_loads_otherwise,
    weights_alone_load_otherwise,
)
from harness.collectives.messages import on_any_rank
from harness.judge.saved import any_rank_figures
from harness.judge.snapshot import Snapshot
from harness.judge.tensors import identical
from harness.judge.trace import Figure, Moment
from harness.reference.context import NothingMoreToLearn, RankContext
from harness.training import saving
from harness.training.engine_run import EngineRun
from harness.training.judged_steps import JudgedSteps, Loaded

# The second step reads weights that this engine has stepped itself.
STEPS = 2


def handed_over(case: Case, scratch: Path) -> Path | None:
    """The folder of an attempt at the first leg that came far enough."""
    needed = [saving.HANDOVER, *([saving.PLAIN_CHECKPOINT] if case.resume == "torch" else [])]
    attempts = sorted(scratch.iterdir())
    return next((at for at in attempts if all((at / name).exists() for name in needed)), None)


def check_transfer(context: RankContext) -> None:
    handover, moment = saving.Handover.read(context.scratch), Moment(saving.SAVED_AFTER, "loading")
    with saving.other_training(context) as run:
        context.trace.required |= {
            ("transferred masters", name)
            for name in run.layout.trainable
            if run.layout.shapes[name].numel()
        }
        with run.at_work(moment):
            _load(run)
        state = run.snapshot(moment)
        figures = _transferred_figures(run, state, handover)
        context.trace.figures.append((moment, figures))
        if on_any_rank(bool(state.stale) or any(figure.error for figure in figures)):
            raise NothingMoreToLearn
        if run.engine.scheduler is not None and context.case.resume != "weights":
            run.engine.scheduler.load_state_dict(handover.saved.scheduler)
            state = dataclasses.replace(state, schedule_position=run.engine.scheduler.last_epoch)
        replayed = None if context.case.resume == "weights" else handover.saved.replayed
        judged = JudgedSteps(run, Loaded(saving.SAVED_AFTER, state, replayed))
        del state, handover
        for _ in range(STEPS):
            judged.step("after the transfer")
        judged.finish()


def _load(run: EngineRun) -> None:
    resume, folder = run.context.case.resume, run.context.scratch
    if resume == "torch":
        run.engine.load_plain(folder / saving.PLAIN_CHECKPOINT)
    elif resume == "weights":
        run.engine.load_weights(folder / saving.CHECKPOINT)
    else:
        run.engine.load(folder / saving.CHECKPOINT)


def _transferred_figures(
    run: EngineRun, state: Snapshot, handover: saving.Handover
) -> list[Figure]:
    """What the engine loses in any load has been reported, so this is held to such a load."""
    expected = _own_slices(handover.loaded, state)
    # A model's own optimizer is held to its replay, in the steps that follow.
    parts = ["masters", *(["moments"] if run.state_keys else []), "step"]
    if run.context.case.resume == "weights":
        cause, parts = weights_alone_load_otherwise(), ["masters"]
        state, expected = (  # a model's own file need not hold the masters
            side.mapped(lambda name, values: values.to(run.recipe.weights_of(name)))
            for side in (state, expected)
        )
    elif run.context.case.resume == "torch":
        cause = torch_checkpoint_loads_otherwise()
    else:
        cause = other_world_size_loads_otherwise(run.context.env.world_size)
        counters = ("loss scale", "scheduler")
        loaded, saved = expected.parts(), handover.saved.state.parts()
        parts += [part for part in counters if identical(loaded[part][""], saved[part][""])]
    by_rank = handover.saved.buffers_by_rank
    figures = any_rank_figures("transferred buffers", state.buffers, state.buffers, by_rank, cause)
    for part in parts:
        figures += expected.part_figures(part, state, "transferred", cause)
    return [
        figure._replace(quantity="transferred frozen weights")
        if figure.tensor in run.layout.shapes and figure.tensor not in run.layout.trainable
        else figure
        for figure in figures
    ]


def _own_slices(whole: Snapshot, like: Snapshot) -> Snapshot:
    regions = like.holders.own
    own = dataclasses.replace(
        whole.only(lambda name: any(name in held for held in like.moments.values())),
        holders=like.holders,
        masters={name: whole.masters[name] for name in regions},
        steps={name: count for name, count in whole.steps.items() if name in regions},
    )
    return own.mapped(lambda name, values: regions[name].of(values))
