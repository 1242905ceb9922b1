"""Gathers what leads up to a step: the weights that its passes use, and how the process trains."""

import functools
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from harness.engines.layouts import Layout, modules_in
from harness.scripts.blobs import Blobs
from harness.scripts.records import Opening, Parts, Pass, Process
from harness.scripts.watching import environment
from harness.scripts.watching.asked import asked_engines
from harness.scripts.watching.counting import StepCount
from harness.scripts.watching.layouts import readable_layout
from harness.scripts.watching.models import Model
from harness.scripts.watching.reading import has_gradient, parts_of

# Of a step's passes, since the first may be a trial from before a checkpoint was loaded.
READINGS = 2


class Openings:
    def __init__(self) -> None:
        self._working: dict[Model, list[Parts]] = {}
        self._initial: Parts = {}
        self._layouts: dict[str, Layout] = {}
        self.dtypes: set[torch.dtype] = set()
        self.dropout_rates: set[float] = set()
        self.compiles_functions = False

    def begin_run(self, blobs: Blobs, keeps_weights: bool, seeds: Mapping[str, Any]) -> None:
        self._blobs, self._keeps_weights, self._seeds = blobs, keeps_weights, dict(seeds)

    @functools.cached_property
    def _asked_engines(self) -> dict[str, str]:
        return asked_engines()

    def note_layouts(self, layouts: Iterable[Layout]) -> None:
        self._layouts |= {layout.engine: layout for layout in layouts}

    def read_initial(self, model: Model) -> None:
        held = readable_layout(model.root).reader.working_weights()
        self._initial |= parts_of(model, held, self._blobs, keep=True)

    def read_working(self, model: Model) -> None:
        readings = self._working.setdefault(model, [])
        if len(readings) < (READINGS if self._keeps_weights else 1):
            held = readable_layout(model.root).reader.working_weights()
            readings.append(parts_of(model, held, self._blobs, self._keeps_weights))

    def take(self, models: Sequence[Model], passes: list[Pass], count: StepCount) -> Opening:
        layouts = {model: readable_layout(model.root) for model in models}
        self.note_layouts(layouts.values())
        working = self._take_working(models)
        self.dtypes |= {part.dtype for part in working[0].values()}
        opening = Opening(process=self._process(models, count), passes=passes, working=working)
        opening.initial_weights, self._initial = self._initial, {}
        for model, layout in layouts.items():
            reader, name_of = layout.reader, model.name_of
            opening.first_names |= {name_of(n): name_of(f) for n, f in reader.first_names().items()}
            if count.step == 1:
                opening.buffers |= parts_of(model, reader.buffers(), self._blobs, keep=True)
            spans = reader.spans() if layout.wrapper is None else ()
            opening.with_gradient |= {name_of(s.name) for s in spans if has_gradient(s.stepped)}
        return opening

    def _take_working(self, models: Sequence[Model]) -> list[Parts]:
        working: list[Parts] = [{} for _ in range(READINGS)]
        for model in models:
            if model not in self._working:
                self.read_working(model)
            for index, merged in enumerate(working):
                merged |= self._working[model][: index + 1][-1]
        self._working = {}
        return working

    def _process(self, models: Sequence[Model], count: StepCount) -> Process:
        (rank, ranks), layouts = environment.place(), self._layouts.values()
        dtypes = self.dtypes.union(*(layout.dtypes for layout in layouts))
        return Process(
            ranks=ranks,
            first_step=count.first_step,
            is_new_launch=count.is_new_launch,
            alike_ranks=max([(rank,), *(layout.groups.tensor for layout in layouts)], key=len),
            engines=tuple(filter(None, self._layouts)),
            engine_settings=tuple(dict(layout.settings) for layout in layouts if layout.settings),
            asked_engines=self._asked_engines,
            dtypes=frozenset(d for d in dtypes if d is not None and d.is_floating_point),
            uses_tf32=environment.uses_tf32([model.root for model in models]),
            had_dropout=bool(self.dropout_rates),
            compiles_functions=self.compiles_functions,
            uses_cuda=torch.cuda.is_initialized(),
            versions=environment.versions(m for model in models for m in modules_in(model.root)),
            trainer=environment.trainer(),
            stand_ins=environment.stand_ins(),
            path=[os.path.abspath(entry) for entry in sys.path],
            seeds=self._seeds,
            has_process_group=dist.is_initialized(),
        )
