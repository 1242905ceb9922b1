"""Hears of one process's passes and steps, and hands each on to what records or forces it."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from harness.engines.layouts import Layout
from harness.scripts.blobs import Blobs
from harness.scripts.folder import RunFolder
from harness.scripts.records import Record
from harness.scripts.watching import environment, seeds
from harness.scripts.watching.averages import MovingAverages
from harness.scripts.watching.clipping import Clipping
from harness.scripts.watching.counting import StepCount
from harness.scripts.watching.disk import require_room
from harness.scripts.watching.forcing import Forcing
from harness.scripts.watching.layouts import readable_layout
from harness.scripts.watching.loaders import Loaders
from harness.scripts.watching.models import Model, Models
from harness.scripts.watching.openings import Openings
from harness.scripts.watching.passes import OpenPass, Passes
from harness.scripts.watching.patching import guarded
from harness.scripts.watching.reading import StepReading
from harness.scripts.watching.steps import Steps
from harness.workload import dropout


class Call(NamedTuple):
    model: Model | None
    own: OpenPass | None


class Watcher:
    def __init__(self) -> None:
        """Its hooks work from now on, as libraries call them while they are imported."""
        self.loaders = Loaders(lambda: self._plan.draws.get(environment.place()[0], {}))
        self.passes, self.clipping, self.steps = Passes(self.loaders), Clipping(), Steps(self)
        self.models = Models()
        self.is_armed = False  # what runs before there is an optimizer is no training
        self.looks = True  # at the next module that is called: it is in no other's pass
        self._met: set[Model] = set()
        self._first_tensors: list[Any] = []  # by which a model is found that is never seen to run

        self._features: set[str] = set()
        self._averages = MovingAverages()
        self.openings = Openings()

    def begin_run(self, folder: RunFolder) -> None:
        """Called once, before the script goes on. In a forked baseline, that is after the fork."""
        self._folder, self._plan, self.blobs = folder, folder.plan(), Blobs(folder.blobs)
        self.forcing = self._plan.forced and Forcing(self._plan.forced, self.blobs)
        self._count = StepCount(folder, self._plan)
        self.openings.begin_run(self.blobs, not self.forcing, seeds.start(self._plan.seeds))
        if self._plan.other_random_numbers:
            seeds.draw_other_numbers()
        self._patches = contextlib.ExitStack()
        if self._plan.without_dropout:
            self.openings.dropout_rates = self._patches.enter_context(
                dropout.calls_without_effect()
            )

    def optimizer_built(self, optimizer: Any) -> None:
        """After a step, it is for a resume within this process, maybe with a new model."""
        self.is_armed = True
        if self._count.records and not self.steps.is_under_way:
            self.models, self._first_tensors = Models(), []
            self._count.resume_in_process()
            self.steps.forget_optimizers()
        self._first_tensors += [t for group in optimizer.param_groups for t in group["params"][:1]]

    def watching(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """A compiled function hides the modules that it calls, so its own inputs must do."""

        @functools.wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not (self.is_armed and self.looks):
                return compiled(*args, **kwargs)
            begun, output = self.begin_call(compiled, args, kwargs), None
            try:
                output = compiled(*args, **kwargs)
            finally:
                if begun:
                    self.end_call(begun, output)
            return output

        return call

    @guarded
    def begin_call(self, called: Any, args: Any, kwargs: Any) -> Call | None:
        if self.steps.is_under_way or torch.utils.data.get_worker_info():
            return None
        if isinstance(called, nn.Module):
            model = self.models.of(called)
            if model is None:
                return None
        else:
            model = None
            if not self.models.all:
                self.models.find_owners(self._first_tensors)
        self._count.stop_if_done()
        for each in [model] if model else self.models.all:
            self._meet(each)
            if self.forcing:
                self.forcing.before_pass(each, self._count.step + 1)
        # Lightning's wrappers get the whole batch, and without them nothing does.
        if model and _is_around_a_lightning_module(called):
            return None
        self.looks = False
        if not torch.is_grad_enabled():
            # A frozen model, or a part of one that trains, may run without gradients in each step.
            is_a_part = model and called.training and not model.is_all_in(called)
            if not (model and model.is_frozen) and not is_a_part:
                self.note_feature("evaluation")
            return Call(model, None)
        return Call(model, self.passes.begin(called, model, (args, kwargs)))

    @guarded
    def end_call(self, call: Call, output: Any) -> None:
        self.looks = True
        if call.own:
            self.passes.end(call.own, output)
            if call.model and call.own.record.samples:
                self.openings.read_working(call.model)

    @guarded
    def cleared(self, holder: Any) -> None:
        if self.passes.has_gradient and not self.steps.is_under_way:
            if isinstance(holder, nn.Module):
                self.passes.clear(list(filter(None, [self.models.of(holder)])))
                return
            held = {id(tensor) for group in holder.param_groups for tensor in group["params"]}
            owners = [m for m in self.models.all if held & set(map(id, m.root.parameters()))]
            self.passes.clear(owners)

    @guarded
    def note_feature(self, name: str) -> None:
        if name not in self._features:
            self._features.add(name)
            self._folder.note_feature(name)

    def _meet(self, model: Model) -> None:
        if model in self._met:
            return
        self._met.add(model)
        if self._plan.without_dropout and dropout.zero_rates(model.root):
            self.openings.dropout_rates.add(1.0)
        if not (self._plan.is_baseline or self._count.step or environment.place()[0]):
            require_room(
                self._folder, self._plan, [readable_layout(each.root) for each in self._met]
            )
        if not (self.forcing or self._count.step):
            self.openings.read_initial(model)

    def continues_step(self, optimizer: Any) -> bool:
        return self._count.awaits(optimizer) and not self.passes.has_gradient

    def begin_step(self, optimizer: Any, layouts: Mapping[Model, Layout]) -> Record:
        opening = None
        self.openings.note_layouts(layouts.values())
        if not self.continues_step(optimizer):
            for model in self.models.all:
                self._meet(model)
            self._count.begin_step()
            opening = self.openings.take(self.models.all, self.passes.take(), self._count)
            is_first_rank = not (self._plan.is_baseline or environment.place()[0])
            if is_first_rank and self._averages.are_found(optimizer, self.models.all):
                self.note_feature("moving averages")
        self._count.begin_turn(optimizer)
        record = Record(step=self._count.step, rank=environment.place()[0], opening=opening)
        if self.forcing:
            self.forcing.before_step(record, layouts)
        return record

    def end_step(self, reading: StepReading) -> None:
        if reading.record.opening:  # an engine clips inside its step
            reading.record.opening.clip_factor = self.clipping.take()
        self._count.end_turn(reading.record)
        if self.forcing:
            self.forcing.after_step(reading)


def _is_around_a_lightning_module(module: Any) -> bool:
    while not hasattr(type(module), "training_step"):
        inner = module._modules.get("module") or module._modules.get("_fsdp_wrapped_module")
        if inner is None:
            return False
        module = inner
    return True
