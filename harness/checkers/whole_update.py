"""Replays the optimizers that need whole tensors, such as Muon or one of the script's own.

The optimizer is built anew from what was recorded of it, over the unsharded parameters, and is
stepped with the recorded weights, gradients and settings. It keeps a state of its own, since an
engine's shards of the state may mean nothing when they are joined.
"""

import collections
import contextlib
import io
import math
import os
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.checkers.base import Checker, Compared, Doubt, Need, Result
from harness.checkers.effect import judged_by_effect
from harness.checkers.optimizer_state import intended_resets
from harness.checkers.update import (
    in_the_scripts_terms,
    too_small_to_judge,
    would_show_a_missing_step,
)
from harness.events.recording import Recording
from harness.events.records import INSIDE, NOT_REPLAYED, Optimizer, StateEntry
from harness.events.steps import Step
from harness.judge.tensors import all_finite
from harness.judge.unsharded import UnshardedReplay, WholeStep
from harness.judge.verdict import shortlist

# torch's optimizers step each tensor by itself, so they are replayed on a few at a time.
ELEMENTS_AT_A_TIME = 2**23


class WholeUpdates(Checker):
    """It goes through the run once for each few parameters, so it holds no model's whole state."""

    subject = "the update"
    events = (Step,)
    needs = (Need.RECORDING, Need.SCRIPTS_CODE)

    def finish(self) -> Iterator[Result]:
        run = self.context.run
        baseline = self.context.baseline.run if self.context.offers(Need.BASELINE) else None
        left_out = judged_by_effect(run, baseline) if baseline else _without_a_replay(run)
        if left_out and not baseline:
            yield Doubt(
                f"the update of {shortlist(tuple(sorted(left_out)))} cannot be replayed, as the "
                "gradient that it is made of was not found in `.grad`: give a baseline"
            )
        batches = list(_batches_of_parameters(run, left_out))
        if not batches:
            return
        resets = intended_resets(self.context)
        groups = (group for step in run.taken for event in step.stepped for group in event.groups)
        if any(group.optimizer.torch_class is None for group in groups):
            self.context.enter_sandbox()
        is_conclusive = any(event.updates for step in run.taken for event in step.stepped)
        is_conclusive |= bool(left_out)  # of which more is said elsewhere
        averaged = {name for step in run.taken for name in step.averaged}
        for names in batches:
            rebuilt = _RebuiltOptimizer(run, baseline, names)
            try:
                for results in _replay(run, rebuilt, resets):
                    is_conclusive |= would_show_a_missing_step([r.figure for r in results])
                    for result in results:
                        if result.figure.tensor in averaged and not result.figure.passes:
                            yield Doubt(_may_reduce_otherwise(rebuilt.recorded.name))
                        else:
                            yield result
            except Exception as error:  # the script's own code runs here
                is_distributed = (baseline or run).steps[0].process.world_size > 1
                yield Doubt(_why_not_replayed(rebuilt.recorded.name, error, is_distributed))
                return
        if not is_conclusive:
            yield too_small_to_judge(self.context)


def _without_a_replay(run: Recording) -> frozenset[str]:
    groups = (item for step in run.taken for item in step.groups.items())
    return frozenset(name for name, (group, *_) in groups if group.optimizer.gradients != "grad")


def _may_reduce_otherwise(optimizer: str) -> str:
    return (
        f"{optimizer} reduces the ranks' gradients itself, and makes another step of their mean "
        "in one process. It may sum them on purpose: give a baseline of one process"
    )


def _why_not_replayed(optimizer: str, error: Exception, is_distributed: bool) -> str:
    first_line = str(error).strip().partition("\n")[0]
    text = f"{optimizer} cannot be replayed unsharded ({type(error).__name__}: {first_line})"
    return f"{text}: give a baseline of one process" if is_distributed else text


def _batches_of_parameters(run: Recording, left_out: frozenset[str]) -> Iterator[list[str]]:
    """Those that are replayed together. They are all of one optimizer."""
    sizes_by_optimizer: dict[tuple[int, str, bool], dict[str, int]] = {}
    for step in run.taken:
        wanted = {name for event in step.stepped for name in event.to_replay_whole} - left_out
        for name in filter(wanted.__contains__, step.groups):
            optimizer = step.groups[name][0].optimizer
            key = optimizer.number, optimizer.name, optimizer.torch_class is not None
            shape = step.before.parts(name)[0].region.shape
            sizes_by_optimizer.setdefault(key, {})[name] = math.prod(shape)
    for (_, _, is_torchs), sizes in sizes_by_optimizer.items():
        names, elements = [], 0
        for name, size in sizes.items():
            names.append(name)
            elements += size
            if is_torchs and elements >= ELEMENTS_AT_A_TIME:
                yield names
                names, elements = [], 0
        if names:
            yield names


def _replay(
    run: Recording, rebuilt: "_RebuiltOptimizer", resets: set[tuple[int, str]]
) -> Iterator[list[Compared]]:
    replay = UnshardedReplay(rebuilt.build, schedule=lambda optimizer: None)
    started: set[str] = set()
    for step in run.taken:
        names = [name for name in rebuilt.first_step_of if rebuilt.takes_part(step, name)]
        if not names:
            continue
        whole = _whole_step(step, names, rebuilt)
        if not all_finite(whole.gradients.values()):  # which `Updates` reports
            return
        new_state = [n for n in names if n not in started or (step.number, n) in resets]
        rebuilt.go_to(step, new_state)
        started.update(names)
        with _without_compiling():
            figures, _ = replay.judge(whole, torch.device(rebuilt.recorded.device))
        yield [
            Compared(
                step.moment, in_the_scripts_terms(figure, step), step.before.ranks(figure.tensor)
            )
            for figure in figures
        ]


def _without_compiling() -> contextlib.AbstractContextManager[Any]:
    """The replay watches each operator, under which a step with `fullgraph=True` would raise."""
    if hasattr(torch.compiler, "set_stance"):  # from torch 2.6
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()


def _whole_step(step: Step, names: Sequence[str], rebuilt: "_RebuiltOptimizer") -> WholeStep:
    # A parameter that sits this step out needs weights all the same.
    step_of = rebuilt.first_step_of | dict.fromkeys(names, step)
    shard_shapes = collections.ChainMap(*(event.shard_shapes for event in step.stepped))
    is_the_scripts = rebuilt.recorded.torch_class is None
    return WholeStep(
        before={name: source.before.whole(name) for name, source in step_of.items()},
        gradients={name: step.gradient_values(name) for name in names if name in step.gradients},
        after={name: step.after.whole(name) for name in names},
        schedule_position=0,
        given_shards={name: shard_shapes[name] for name in names if name in shard_shapes},
        is_split=is_the_scripts or any(step.before.is_split(name) for name in names),
    )


class _RebuiltOptimizer:
    """Builds the optimizer of some parameters, and gives it each step's recorded settings.

    A script's own optimizer may have been made for its ranks. So if the baseline is one process,
    the class and the attributes are taken from there.
    """

    def __init__(self, run: Recording, baseline: Recording | None, names: Sequence[str]) -> None:
        self._run = run
        self.first_step_of = {n: next(s for s in run.taken if n in s.groups) for n in names}
        self._step = self._source = self.first_step_of[names[0]]
        self.recorded = _optimizer_of(self._step, names[0])
        is_alone = baseline is not None and baseline.steps[0].process.world_size == 1
        if baseline and is_alone and self.recorded.torch_class is None:
            self._source = next((s for s in baseline.taken if names[0] in s.groups), self._source)
        self._model = _optimizer_of(self._source, names[0])
        self._new_state: list[str] = []

    def takes_part(self, step: Step, name: str) -> bool:
        if name not in step.groups:
            return False
        optimizer = _optimizer_of(step, name)
        return (optimizer.number, optimizer.name) == (self.recorded.number, self.recorded.name)

    def go_to(self, step: Step, new_state: list[str]) -> None:
        """The next step has this one's settings, and for those parameters its state too."""
        self._step, self._new_state = step, new_state

    def build(self, named: Iterable[tuple[str, Tensor]]) -> torch.optim.Optimizer:
        tensors = dict(named)
        # The replay also tries it on tensors of its own, which get the first matrix's settings.
        a_matrix = max(self.first_step_of, key=self._is_a_matrix)
        groups: dict[object, tuple[str, list[Tensor]]] = {}
        for name, tensor in tensors.items():
            like = name if name in self.first_step_of else a_matrix
            groups.setdefault(self._history_of(like), (like, []))[1].append(tensor)
        optimizer = self._construct(tensors, [{"params": params} for _, params in groups.values()])

        def take_what_was_recorded(*hook_arguments: object) -> None:
            for group, (name, _) in zip(optimizer.param_groups, groups.values(), strict=True):
                for key, value in self._settings(name).items():
                    # Some optimizers insist on a tensor for their learning rate.
                    is_a_tensor = isinstance(group.get(key), Tensor)
                    group[key] = torch.full_like(group[key], value) if is_a_tensor else value
            for name in self._new_state:
                if name in tensors:
                    optimizer.state[tensors[name]] = self._state(name, tensors[name])

        optimizer.register_step_pre_hook(take_what_was_recorded)
        return optimizer

    def _is_a_matrix(self, name: str) -> bool:
        return len(self.first_step_of[name].before.parts(name)[0].region.shape) == 2

    def _history_of(self, name: str) -> object:
        """Parameters may share a group if this is equal."""
        groups = (step.groups[name][0] for step in self._run.taken if name in step.groups)
        return tuple((group.index, repr(group.settings)) for group in groups)

    def _settings(self, name: str) -> dict[str, Any]:
        step = self._step if name in self._step.groups else self.first_step_of[name]
        settings = step.groups[name][0].settings
        if name in self._source.groups:
            settings = self._source.groups[name][0].settings | settings
        return {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in settings.items()
            if key not in NOT_REPLAYED
        }

    def _construct(self, tensors: Mapping[str, Tensor], groups: list[dict[str, Any]]) -> Any:
        if self._model.torch_class:
            return getattr(torch.optim, self._model.torch_class)(groups)
        if self._model.pickled is None:
            raise TypeError("it holds something that cannot leave its process")
        process = self._source.process
        sys.path += [entry for entry in process.python_path if entry not in sys.path]
        if process.world_size == 1 and process.has_process_group and not dist.is_initialized():
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        pickled = self._source.store.values(self._model.pickled).numpy().tobytes()
        kind, attributes = _Unpickler(pickled, tensors).load()
        optimizer = object.__new__(kind)
        groups = [attributes.get("defaults", {}) | group for group in groups]
        for group in groups:
            group.update({key: torch.tensor(0.0) for key in self._model.tensor_settings})
        vars(optimizer).update(attributes, state=collections.defaultdict(dict), param_groups=groups)
        optimizer._patch_step_function()
        return optimizer

    def _state(self, name: str, weights: Tensor) -> dict[str, Any]:
        step = self._step if self._model.name == self.recorded.name else self._source
        by_rank = [entries for entries in step.state_before(name).values() if entries]
        state = {
            key: _joined(step, [entries[key] for entries in by_rank], weights.device)
            for key in (by_rank[0] if by_rank else ())
        }
        if any(INSIDE in key for key in state):
            raise TypeError("it starts from a quantized state, which cannot be rebuilt")
        if self._model.torch_class and "step" in state:
            device = weights.device if self._settings(name).get("fused") else "cpu"
            state["step"] = torch.tensor(float(state["step"]), device=device)
        return state


def _optimizer_of(step: Step, name: str) -> Optimizer:
    return step.groups[name][0].optimizer


def _joined(step: Step, entries: list[StateEntry], device: torch.device) -> Any:
    if entries[0].part is None:
        return entries[0].number
    parts = {entry.part.region: entry.part for entry in reversed(entries) if entry.part}
    whole = step.store.whole(list(parts.values())).clone()
    return whole.to(device) if whole.ndim else whole


class _Unpickler(pickle.Unpickler):
    """Puts our tensors where the optimizer's attributes referred to the script's parameters."""

    def __init__(self, pickled: bytes, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def persistent_load(self, name: str) -> Tensor:
        return self._tensors[name]
