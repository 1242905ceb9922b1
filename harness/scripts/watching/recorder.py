"""Turns one process's passes and steps into events, and stops the process after its last step."""

import contextlib
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from msgspec.structs import replace

from harness.emulated import races, stand_ins
from harness.engines.layouts import Layout, layout_of, modules_in
from harness.events.log import LogWriter, Stopped
from harness.events.records import Noticed, Parts, Process, StepBegan
from harness.events.samples import tensors_in
from harness.events.tensors import Keep, TensorStore
from harness.judge.slices import local, plain
from harness.scripts.folder import ANOTHER_LAUNCH, MOST_SKIPPED, Plan, RunFolder
from harness.scripts.watching import environment
from harness.scripts.watching.asked import asked_engines
from harness.scripts.watching.clipping import Clipping
from harness.scripts.watching.copies import MovingAverages
from harness.scripts.watching.disk import require_room
from harness.scripts.watching.forcing import Forcing
from harness.scripts.watching.giving import Giving
from harness.scripts.watching.keeping import Keeping
from harness.scripts.watching.loaders import Loaders
from harness.scripts.watching.models import Model, Models
from harness.scripts.watching.module_runs import ModuleRuns
from harness.scripts.watching.passes import Passes
from harness.scripts.watching.reading import StepReader, StepReading, has_gradient, parts_of
from harness.scripts.watching.refusing import DRY_RUN, wait_for_the_end
from harness.scripts.watching.sample_values import Handler, SampleValues
from harness.scripts.watching.stepped_copies import SteppedCopies
from harness.startup.imports import START
from harness.topology import Groups
from harness.workload import dropout

# The weights of a step's first two passes are read, since the first may be a trial from before a
# checkpoint was loaded.
WORKING_READINGS = 2


class StepCount:
    """Numbers a process's steps, going on from those that earlier launches have logged."""

    def __init__(self, folder: RunFolder, plan: Plan) -> None:
        self._folder, self._plan = folder, plan
        self.step = self._taken = 0
        self.has_stepped = False
        self._optimizers: list[Any] = []  # that have had their turn in the latest step
        self._usual_turns, self._is_taken = 0, False
        self._begin_launch()
        os.register_at_fork(after_in_child=self._begin_launch)

    def _begin_launch(self) -> None:
        with contextlib.suppress(OSError):
            self.step, self._taken = self._folder.progress()
        self.first_step_of_launch = self.first_step = self.step + 1
        steps = self._plan.longer_launches.get(self.first_step, self._plan.steps)
        self._most_taken = self._taken + steps
        self._last_step = min(self.step + steps + MOST_SKIPPED, self._plan.most_attempts)
        races.log_to(self._folder.race_log(self.step + 1))

    def resume_in_process(self) -> None:
        self.first_step, self._optimizers = self.step + 1, []

    def awaits(self, optimizer: Any) -> bool:
        """Whether the latest step could still take in this optimizer's turn."""
        return bool(self._optimizers) and all(optimizer is not o for o in self._optimizers)

    def begin_step(self) -> None:
        self._usual_turns, self._optimizers = len(self._optimizers), []
        self.step, self._is_taken = self.step + 1, False

    def begin_turn(self, optimizer: Any) -> None:
        self._optimizers.append(optimizer)

    def end_turn(self, is_skipped: bool) -> None:
        self.has_stepped = True
        races.log_to(self._folder.race_log(self.step + 1))
        if not is_skipped and not self._is_taken:
            self._taken, self._is_taken = self._taken + 1, True

    @property
    def all_have_had_their_turn(self) -> bool:
        """As far as the step before tells. In the first step it is not known."""
        return len(self._optimizers) == self._usual_turns

    @property
    def is_done(self) -> bool:
        return self._taken >= self._most_taken or self.step >= self._last_step


class Recorder:
    """It exists from torch's import on. A forked baseline learns of its run only later."""

    def __init__(self) -> None:
        self.models = Models()
        self.loaders = Loaders()
        self.passes = Passes(self.loaders)
        self.clipping = Clipping()
        self.sample_values: SampleValues | None = None  # only in the runs of a hand-over
        self.module_runs = ModuleRuns()
        self.copies = SteppedCopies()
        # What the hooks have seen so far.
        self.dtypes: set[torch.dtype] = set()
        self.dropout_rates: set[float] = set()
        self.compiles_functions = False
        self.vocabularies: dict[int, int] = {}  # by the size that was asked for, the one built
        self.needs_whole_gradients = False  # some optimizer cannot be replayed on its rank

        self._count: StepCount | None = None
        self._met: set[Model] = set()
        self._noticed: set[str] = set()
        self._layouts: dict[str, Layout] = {}  # the latest of each engine
        self._averages = MovingAverages()
        self._process: Process | None = None
        # For the next `StepBegan`.
        self._initial_weights: Parts = {}
        self._working: dict[Model, list[Parts]] = {}
        self._has_stepped: set[Model] = set()
        self._left: Parts = {}
        # A baseline's models whose copies have been stepped. They are forced at their next pass.
        self._awaiting_copies: set[Model] = set()
        self._losses: list[torch.Tensor] = []

    def begin_run(self, folder: RunFolder, plan: Plan, seeds: dict[str, Any]) -> None:
        self._folder, self._plan, self._seeds = folder, plan, seeds
        self._log, self._store = LogWriter(folder.log, folder.node), TensorStore(folder.tensors)
        self._count = StepCount(folder, plan)
        self.module_runs.is_on = self._count.step == 0 and not (plan.forced and plan.forced.jitter)
        self._reader = StepReader(self._store, plan)
        self._forcing = Forcing(plan.forced, self._store) if plan.forced else None
        self.loaders.replacements = plan.indices

    @property
    def plan(self) -> Plan:
        return self._plan

    def begin_hand_over(self, is_training: Callable[[], bool]) -> None:
        handler: Handler = Keeping(self._store)
        if self._plan.given_samples:
            handler = Giving(Path(self._plan.given_samples), step=lambda: self.count.step + 1)
        self.sample_values = SampleValues(handler, self.passes, is_training)
        self.sample_values.install()
        self.loaders.hand_over = self.sample_values.batch_yielded

    @property
    def count(self) -> StepCount:
        assert self._count is not None
        return self._count

    @property
    def has_stepped(self) -> bool:
        return self._count is not None and self._count.has_stepped

    def resume_in_process(self) -> None:
        """The script has built a new optimizer, and maybe a new model."""
        self.models = Models()
        self.copies.forget_models()
        self.count.resume_in_process()
        self._reader.forget_optimizers()

    def notice(self, feature: Literal["evaluation", "moving averages", "loss scale"]) -> None:
        if feature not in self._noticed:
            self._noticed.add(feature)
            self._log.append(Noticed(environment.rank(), feature))

    def stop_if_done(self) -> None:
        if self.count.is_done:
            stopped = Stopped(
                rank=environment.rank(),
                world_size=environment.world_size(),
                first_step=self.count.first_step_of_launch,
                script=environment.script(),
            )
            self._log.append(stopped)
            wait_for_the_end()

    # Forward passes.

    def before_pass(self, model: Model) -> None:
        self._meet(model)
        if self._forcing:
            if model in self._awaiting_copies and torch.is_grad_enabled():
                self._awaiting_copies.remove(model)
                self._left |= self.copies.read_weights([model], self._store)
                layouts = {model: layout_of(model.root)}
                self._forcing.after_step(layouts, self.copies.copied_names, self.count.step)
            self._forcing.before_pass(model, self.count.step + 1)

    def _meet(self, model: Model) -> None:
        if model in self._met:
            return
        self._met.add(model)
        self.copies.meet(model)
        if self._forcing:
            self._left |= self.copies.read_weights([model], self._store)
        if self._plan.without_dropout and dropout.zero_rates(model.root):
            self.dropout_rates.add(1.0)
        if self.count.step > 0 or self._forcing:
            return
        if environment.rank() == 0 and not self._plan.is_baseline:
            layouts = [layout_of(met.root) for met in self._met]
            keeps_gradients = self.needs_whole_gradients or bool(self.copies.copied_names)
            require_room(self._folder, self._plan, layouts, keeps_gradients)
        weights = layout_of(model.root).reader.working_weights()
        self._initial_weights |= parts_of(model, weights, self._store, Keep.VALUES)

    def read_working_weights(self, model: Model) -> None:
        readings = self._working.setdefault(model, [])
        if self._forcing:
            most, keep = 1, Keep.DIGEST
        else:
            # The first values include the frozen weights, which a baseline must be given.
            most, keep = (
                WORKING_READINGS,
                Keep.SKETCH if model in self._has_stepped else Keep.VALUES,
            )
        if len(readings) < most:
            weights = layout_of(model.root).reader.working_weights()
            readings.append(parts_of(model, weights, self._store, keep))

    def backward_begins(self, outputs: Any) -> None:
        if self.compiles_functions:
            self.passes.note_backward()
        for _, tensor in tensors_in(outputs):
            if tensor.numel() == 1 and tensor.is_floating_point():
                # It is read with the step, so that the host does not wait for the GPU here.
                self._losses.append(plain(local(tensor)).clone())

    # Steps.

    def continues_step(self, optimizer: Any) -> bool:
        """Optimizers that step with no pass between them make one step."""
        return self.count.awaits(optimizer) and not self.passes.has_gradient

    def begin_turn(
        self, optimizer: Any, layouts: Mapping[Model, Layout], held: set[int] | None
    ) -> StepReading:
        """`held` has the ids of the optimizer's tensors, unless it holds all of its model's."""
        self._layouts |= {layout.engine: layout for layout in layouts.values()}
        began = None if self.continues_step(optimizer) else self._begin_step(optimizer)
        self.count.begin_turn(optimizer)
        reading = StepReading(self._reader, layouts, held, began)
        if self.copies.are_stepped:
            reading.copied = self.copies.read_weights(self.models.all, self._store)
        if self._forcing:
            reading.changed = self._forcing.changed_weights(layouts)
        return reading

    def end_turn(self, reading: StepReading) -> None:
        stepped = reading.finish(environment.rank(), self.count.step)
        if reading.began:  # only now, since an engine clips inside its step
            self._log.append(reading.began, replace(stepped, clip_factor=self.clipping.take()))
        else:
            self._log.append(stepped)
        self.count.end_turn(stepped.is_skipped)
        # A pipeline's later stage may never begin another pass, so it must not wait for one.
        steps_everything = reading.began and reading.began.with_gradient <= stepped.before.keys()
        if self.count.all_have_had_their_turn or (self.count.step == 1 and steps_everything):
            self.stop_if_done()
        if self._forcing:
            self._forcing.after_step(reading.layouts, reading.names, self.count.step)
            if self.copies.are_stepped:
                self._awaiting_copies = set(self.copies.copied_names)

    def _begin_step(self, optimizer: Any) -> StepBegan:
        models = self.models.all
        for model in models:
            self._meet(model)
        if not self.has_stepped and self._folder.told(DRY_RUN):
            self._folder.tell(ANOTHER_LAUNCH, environment.script())
            wait_for_the_end()
        self.stop_if_done()
        kept, handed_over = self.sample_values.end_step() if self.sample_values else ([], None)
        self.count.begin_step()

        first_names: dict[str, str] = {}
        buffers: Parts = {}
        with_gradient: set[str] = set()
        for model in models:
            layout = layout_of(model.root)
            self._layouts[layout.engine] = layout
            for name, first_name in layout.reader.first_names().items():
                first_names[model.name_of(name)] = model.name_of(first_name)
            if self.count.step == 1:
                buffers |= parts_of(model, layout.reader.buffers(), self._store, Keep.VALUES)
            if layout.wrapper is None:
                spans = (span for span in layout.reader.spans() if has_gradient(span.stepped))
                with_gradient.update(model.name_of(span.name) for span in spans)
        # A pipeline's stage may have copies of weights that its passes have now shown to be idle.
        *working, initial_weights = (
            {name: part for name, part in parts.items() if name in first_names}
            for parts in (*self._take_working_weights(), self._initial_weights)
        )
        began = StepBegan(
            rank=environment.rank(),
            step=self.count.step,
            process=self._describe_process(),
            passes=self.passes.take(),
            batches=self.loaders.take_yielded(),
            kept=kept,
            handed_over=handed_over,
            losses=[loss.item() for loss in self._losses],
            working=working,
            first_names=first_names,
            with_gradient=frozenset(with_gradient),
            buffers=buffers,
            modules=self.module_runs.take(models),
            initial_weights=initial_weights,
            left=self._left if self.copies.are_stepped else {},
        )
        self._left = {}
        self._initial_weights, self._losses = {}, []
        self._has_stepped.update(models)
        looks_for_averages = environment.rank() == 0 and not self._plan.is_baseline
        if looks_for_averages and self._averages.are_found(optimizer, models):
            self.notice("moving averages")
        return self._forcing.add_findings(began) if self._forcing else began

    def _take_working_weights(self) -> list[Parts]:
        for model in self.models.all:
            if model not in self._working:
                self.read_working_weights(model)
        first: Parts = {}
        last: Parts = {}
        for model in self.models.all:
            first |= self._working[model][0]
            last |= self._working[model][-1]
        self._working = {}
        self.dtypes.update(part.dtype for part in first.values())
        return [first] if first == last else [first, last]

    def _describe_process(self) -> Process:
        layouts = self._layouts.values()
        roots = [model.root for model in self.models.all]
        dtypes = self.dtypes.union(*(layout.dtypes for layout in layouts))
        if self._process is None or self.count.step == self.count.first_step:
            # These walk the stack and read files, and do not change from step to step.
            self._process = Process(
                asked_engines=asked_engines(),
                versions=environment.versions(m for root in roots for m in modules_in(root)),
                trainer=environment.trainer(),
                start=os.environ.get(START, ""),
            )
        return replace(
            self._process,
            world_size=environment.world_size(),
            groups=max((layout.groups for layout in layouts), key=_ranks_in, default=Groups()),
            undecided=max((layout.undecided for layout in layouts), key=len, default=()),
            first_step=self.count.first_step,
            is_new_launch=self.count.first_step == self.count.first_step_of_launch,
            engines=tuple(layout.engine for layout in layouts if layout.engine),
            engine_settings=tuple(dict(layout.settings) for layout in layouts if layout.settings),
            dtypes=frozenset(d for d in dtypes if d is not None and d.is_floating_point),
            uses_tf32=environment.uses_tf32(roots),
            uses_cuda=torch.cuda.is_initialized(),
            had_dropout=bool(self.dropout_rates),
            compiles_functions=self.compiles_functions,
            vocabularies=tuple(self.vocabularies.values()),
            has_process_group=dist.is_initialized(),
            stand_ins=stand_ins.in_use(),
            python_path=[os.path.abspath(entry) for entry in sys.path],
            seeds=self._seeds if self.count.step == 1 else {},
        )


def _ranks_in(groups: Groups) -> int:
    return sum(map(len, groups))
