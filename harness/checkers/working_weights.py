"""The forward pass must compute with the optimizer's weights, rounded to its own dtype."""

import functools
from collections.abc import Iterator

from torch import Tensor

from harness.causes import scripts as causes
from harness.checkers.base import Checker, Compared, Result
from harness.events import sketch
from harness.events.records import Part
from harness.events.steps import Sharded, Step
from harness.events.tensors import digest_of
from harness.judge.slices import Slice
from harness.judge.tensors import exact, identical
from harness.judge.trace import Figure


class WorkingWeights(Checker):
    subject = "the working weights"
    events = (Step,)

    def feed(self, step: Step) -> Iterator[Result]:
        for name, first_name in step.first_names.items():
            if first_name not in step.before or name not in step.working:
                continue
            # One of the passes that were read will do, as another may have been a trial.
            stale = _stale_slices(step, step.working, name, first_name)
            for reading in step.working_readings[:-1] if stale else ():
                stale = min(stale, _stale_slices(step, reading, name, first_name), key=len)
            yield from stale or [Compared(step.moment, Figure("working weights", name, 0.0))]


def _stale_slices(step: Step, working: Sharded, name: str, first_name: str) -> list[Compared]:
    whole_master = functools.cache(lambda: step.before.whole(first_name))
    master_parts = [step.before.by_rank[rank][first_name] for rank in step.before.ranks(first_name)]
    known_right = {(part.region, part.digest) for part in master_parts}
    stale = []
    for rank in working.ranks(name):
        part = working.by_rank[rank][name]
        if (part.region, part.digest) in known_right:
            continue
        master = part.region.of(whole_master()).to(part.dtype)
        figure = None if digest_of(master) == part.digest else _figure(step, name, part, master)
        if figure and figure.error:
            stale.append(Compared(step.moment, figure, [rank]))
        else:
            known_right.add((part.region, part.digest))
    return stale


def _figure(step: Step, name: str, part: Part, master: Tensor) -> Figure:
    if part.has_values:
        working = Slice(part.region, step.store.values(part), part.read_as)
    else:
        assert part.sketch is not None
        working = Slice(part.sketch.region, step.store.values(part.sketch))
        master = sketch.sketch_of(part.region, master)
    cause = causes.stale_working_weights(at_a_start=step.number == 1 or step.resumes)
    return working_weights_figure(name, working, master)._replace(cause=cause)


def working_weights_figure(
    name: str, working: Slice, master: Tensor, replica: int | None = None
) -> Figure:
    """Of one slice. `check` calls this on its ranks, whose tensors never leave them."""
    values = working.values.cpu()
    if working.read_as and identical(values.to(working.read_as), master.to(working.read_as)):
        values = master
    partial = None if replica is None else {name: replica}
    return exact("working weights", {name: values}, {name: master}, partial=partial)[0]
