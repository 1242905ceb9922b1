"""Holds the state that an engine starts with to the plain model's."""

from collections.abc import Iterator

from harness.causes.state import other_initial_buffers, other_initial_weights
from harness.causes.updates import other_initial_loss_scale
from harness.collectives.messages import from_all_ranks
from harness.judge.drawn import beginning, drawn_figures, repeated_figures
from harness.judge.snapshot import Snapshot
from harness.judge.tensors import Tensors, exact, rounded
from harness.judge.trace import Figure
from harness.training.engine_run import EngineRun


def start_figures(run: EngineRun, start: Snapshot, scales_loss: bool) -> list[Figure]:
    """An engine may make its masters from the rounded weights, so both sides are rounded."""
    weights_of, buffers_of = run.recipe.weights_of, run.recipe.buffers_of
    initial = dict(run.context.model.build(run.seed, run.context.case.recompute).named_parameters())
    cause = other_initial_weights()
    figures: list[Figure] = []
    if run.context.case.init == "lazy":
        figures += _drawn_figures(start, initial)
    else:
        for name, region in start.holders.own.items():
            pair = start.masters[name], region.of(initial.pop(name).detach()).cpu()
            ours, theirs = (rounded({name: weights}, weights_of) for weights in pair)
            figures += exact("initial weights", ours, theirs, cause, start.holders.partial)
    # The references take the engine's buffers, so a wrong constant would mislead them too.
    held = {
        name: buffer for name, buffer in run.setup.initial_buffers.items() if name in start.buffers
    }
    figures += exact(
        "initial buffers",
        rounded(start.buffers, buffers_of),
        rounded(held, buffers_of),
        other_initial_buffers(),
    )
    if scales_loss:
        error = abs(start.loss_scale - run.loss_scaling.initial)
        figures.append(Figure("loss scale", "", error, cause=other_initial_loss_scale()))
    return figures


def _drawn_figures(start: Snapshot, initial: Tensors) -> Iterator[Figure]:
    holders = start.holders
    beginnings = from_all_ranks({name: beginning(own) for name, own in start.masters.items()})
    for name, region in holders.own.items():
        others = {
            rank: beginnings[rank][name]
            for rank, held in enumerate(holders.by_rank[: holders.rank])
            if held.get(name, region) != region
        }
        values = start.masters[name]
        yield from drawn_figures(name, values, initial[name].detach().cpu(), "the model's own")
        yield from repeated_figures(name, values, others)
