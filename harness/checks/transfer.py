"""The second leg: loading through plain torch, the weights alone, or on other ranks.

The data and the order of summation are not the saved run's, so the steps that follow are held to
the truth, and not to that run bit for bit.
"""

import dataclasses
from pathlib import Path

from harness.case import Case
from harness.checks import saving
from harness.checks.bench import Bench, NothingMoreToLearn
from harness.checks.examiner import Examiner
from harness.checks.training import Training
from harness.checks.unwritten_memory import unwritten_memory_as_nan
from harness.judge.saved import any_rank_figures
from harness.judge.snapshot import Snapshot, working_figures
from harness.judge.tensors import exact, identical, rounded
from harness.judge.trace import Figure, Moment

# The second step reads weights that this engine has stepped itself.
STEPS = 2


def handed_over(case: Case, scratch: Path) -> Path | None:
    """The folder of an attempt at the first leg that came far enough."""
    needed = [saving.HANDOVER, *([saving.PLAIN_CHECKPOINT] if case.resume == "torch" else [])]
    attempts = sorted(scratch.iterdir())
    return next((at for at in attempts if all((at / name).exists() for name in needed)), None)


def check_transfer(bench: Bench) -> None:
    handover, moment = saving.Handover.read(bench.scratch), Moment(saving.SAVED_AFTER, "loading")
    with saving.other_training(bench) as run:
        bench.trace.required |= {("transferred masters", name) for name in run.layout.trainable}
        _load(run)
        state = run.snapshot(moment)
        figures = _transferred_figures(run, state, handover)
        bench.trace.figures.append((moment, figures))
        stale = working_figures(state, run.layout, run.recipe.weights_of)  # as in the snapshot
        if run.on_any_rank(any(figure.error for figure in (*figures, *stale))):
            raise NothingMoreToLearn
        if run.engine.scheduler is not None and bench.case.resume != "weights":
            run.engine.scheduler.load_state_dict(handover.saved.scheduler)
            state = dataclasses.replace(state, schedule_position=run.engine.scheduler.last_epoch)
        examiner = Examiner(run, (saving.SAVED_AFTER, state))
        for _ in range(STEPS):
            examiner.step("after the transfer")
        examiner.finish()


@unwritten_memory_as_nan()
def _load(run: Training) -> None:
    resume, folder = run.bench.case.resume, run.bench.scratch
    if resume == "torch":
        run.engine.load_plain(folder / saving.PLAIN_CHECKPOINT)
    elif resume == "weights":
        run.engine.load_weights(folder / saving.CHECKPOINT)
    else:
        run.engine.load(folder / saving.CHECKPOINT)


def _transferred_figures(run: Training, state: Snapshot, handover: saving.Handover) -> list[Figure]:
    """What the engine loses in any load has been reported, so this is held to such a load."""
    actual, expected, saved = state.parts(), handover.loaded.parts(), handover.saved.state.parts()
    parts = ["masters", "moments", "step"]
    if run.bench.case.resume == "weights":
        cause, parts = "loading the weights alone gives other weights than resuming", ["masters"]
        for side in (actual, expected):  # a model's own file need not hold the masters
            side["masters"] = rounded(side["masters"], run.recipe.weights_of)
    elif run.bench.case.resume == "torch":
        cause = "loading plain torch's checkpoint gives another state than loading its own"
    else:
        cause = f"loading on {run.bench.env.world_size} ranks gives another state than on the same"
        counters = ("loss scale", "scheduler")
        parts += [part for part in counters if identical(expected[part][""], saved[part][""])]
    by_rank = handover.saved.buffers_by_rank
    figures = any_rank_figures("transferred buffers", state.buffers, state.buffers, by_rank, cause)
    for part in parts:
        figures += exact(f"transferred {part}", actual[part], expected[part], cause)
    return [
        figure._replace(quantity="transferred frozen weights")
        if figure.tensor in run.layout.shapes and figure.tensor not in run.layout.trainable
        else figure
        for figure in figures
    ]
