"""Tells which of a process's calls are forward passes of a model, and which are evaluations."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from harness.engines.torch.axes import observed
from harness.engines.torch.readers.placements import spec_of
from harness.events.samples import tensors_in
from harness.ranks.loopback import stores_on_loopback
from harness.scripts.folder import RunFolder
from harness.scripts.watching import seeds
from harness.scripts.watching.models import Model, Models
from harness.scripts.watching.optimizers import tensors_of, torch_class_of
from harness.scripts.watching.passes import OpenPass
from harness.scripts.watching.patching import guarded
from harness.scripts.watching.recorder import Recorder
from harness.scripts.watching.replay import ELEMENTWISE
from harness.scripts.watching.steps import Steps
from harness.workload import dropout


class Call(NamedTuple):
    """An outermost call of a module or of a compiled function."""

    model: Model | None
    forward: OpenPass | None  # None without gradients
    inputs: tuple[Any, Any]  # its arguments and keywords, which in a baseline may be the command's


class Watcher:
    def __init__(self) -> None:
        """Its hooks work from now on, as libraries call them while they are imported."""
        self.recorder = Recorder()
        self.steps, self.clipping = Steps(self.recorder), self.recorder.clipping
        self.has_an_optimizer = False  # what runs before there is one is no training
        self.is_in_a_call = self.is_in_a_trial = False
        self._first_tensors: list[Any] = []  # by which a model is found that is never seen to run
        self._patches = contextlib.ExitStack()

    def begin_run(self, folder: RunFolder) -> None:
        """Called once, before the script goes on. In a forked baseline, that is after the fork."""
        plan = folder.plan()
        self.recorder.begin_run(folder, plan, seeds.start(plan.seeds))
        if plan.is_baseline and os.environ.get("WORLD_SIZE") == "1":
            self._patches.enter_context(stores_on_loopback())  # it has no peer to listen for
        if plan.other_random_numbers:
            seeds.draw_other_numbers()
        if plan.keeps_samples or plan.given_samples:
            self.recorder.begin_hand_over(self._is_training)
        if plan.without_dropout:
            self.recorder.dropout_rates = self._patches.enter_context(
                dropout.calls_without_effect()
            )

    def _is_training(self) -> bool:
        is_busy = self.steps.is_under_way or self.is_in_a_trial
        return self.has_an_optimizer and not is_busy and not torch.utils.data.get_worker_info()

    def optimizer_built(self, optimizer: Any) -> None:
        if self.steps.is_under_way:  # it is an engine's helper, or the replay's
            return
        self.has_an_optimizer = True
        if self.recorder.has_stepped:
            self._first_tensors = []
            self.recorder.resume_in_process()
        self.recorder.copies.optimizer_built(optimizer)
        self._first_tensors += [t for group in optimizer.param_groups for t in group["params"][:1]]
        if optimizer.param_groups and torch_class_of(optimizer) not in ELEMENTWISE:
            self.recorder.needs_whole_gradients = True

    def stage_built(self) -> None:
        """A module that was run for its shapes may now turn out to be a chunk of a larger model."""
        if not self.recorder.has_stepped:
            self.recorder.models = Models()

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Goes around passes that a library makes only to learn the shapes of tensors."""
        was_in_a_call, self.is_in_a_call, self.is_in_a_trial = self.is_in_a_call, True, True
        try:
            yield
        finally:
            self.is_in_a_call, self.is_in_a_trial = was_in_a_call, False

    def watching(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """A compiled function hides the modules that it calls, so its own inputs must do."""

        @functools.wraps(compiled)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self.is_in_a_call or not self.has_an_optimizer:
                return compiled(*args, **kwargs)
            if torch._C._current_graph_task_id() != -1:  # it is part of a backward pass
                return compiled(*args, **kwargs)
            call, output = self.begin_call(compiled, args, kwargs), None
            if call:
                args, kwargs = call.inputs
            try:
                output = compiled(*args, **kwargs)
            finally:
                if call:
                    self.end_call(call, output)
            return output

        return watched

    @guarded
    def begin_call(self, called: Any, args: Any, kwargs: Any) -> Call | None:
        """None if the call is no pass of a model, though one inside it may be."""
        if self.steps.is_under_way or torch.utils.data.get_worker_info():
            return None
        recorder, model = self.recorder, None
        if isinstance(called, nn.Module):
            model = recorder.models.of(called)
            if model is None:
                return None
        elif not recorder.models.all:
            recorder.models.find_owners(self._first_tensors)
        recorder.stop_if_done()
        for about_to_run in [model] if model else recorder.models.all:
            recorder.before_pass(about_to_run)
        # Lightning's wrappers get the whole batch, and without them nothing does.
        if model and _is_around_a_lightning_module(called):
            return None
        self.is_in_a_call = True
        if not recorder.has_stepped:
            for _, tensor in tensors_in((args, kwargs)):
                if spec := spec_of(tensor):
                    observed.note_activation(spec.mesh, spec.placements)
        inputs, is_a_pass = (args, kwargs), torch.is_grad_enabled()
        if is_a_pass:
            recorder.passes.count_call(called, model)
        if recorder.sample_values:
            inputs = recorder.sample_values.call_begins(inputs, is_a_pass)
        if is_a_pass:
            return Call(model, recorder.passes.begin(called, model, inputs), inputs)
        # A frozen model, or a part of one that trains, may run without gradients in each step.
        if not (model and (model.is_frozen or (called.training and not model.is_all_in(called)))):
            recorder.notice("evaluation")
        return Call(model, forward=None, inputs=inputs)

    @guarded
    def end_call(self, call: Call, output: Any) -> None:
        self.is_in_a_call = False
        self.recorder.module_runs.pass_ended(call.forward)
        if call.forward:
            self.recorder.passes.end(call.forward, output)
            if call.model and call.forward.samples:
                self.recorder.read_working_weights(call.model)
        if self.recorder.sample_values:
            self.recorder.sample_values.call_ended(call.forward, output)

    @guarded
    def gradients_cleared(self, holder: Any) -> None:
        """`holder` is the module or the optimizer whose `zero_grad` is called."""
        passes, models = self.recorder.passes, self.recorder.models
        if self.steps.is_under_way or not passes.has_gradient:
            return
        if isinstance(holder, nn.Module):
            model = models.of(holder)
            passes.clear([model] if model else [])
        else:
            held = set(map(id, tensors_of(holder)))
            passes.clear([m for m in models.all if held & set(map(id, m.root.parameters()))])

    @guarded
    def loss_scaler_steps(self) -> None:
        self.recorder.notice("loss scale")


def _is_around_a_lightning_module(module: Any) -> bool:
    while not hasattr(type(module), "training_step"):
        inner = module._modules.get("module") or module._modules.get("_fsdp_wrapped_module")
        if inner is None:
            return False
        module = inner
    return True
