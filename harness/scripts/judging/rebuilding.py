"""Builds a script's optimizer anew, over whole tensors, from what was recorded of it."""

import collections
import io
import os
import pickle
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.engines.reader import INSIDE
from harness.scripts.recording import Recording, Step
from harness.scripts.records import Kept, Optimizer, Part

# They ask for a GPU or a graph, and change a result only by `kernel_rounding`.
_LEFT_OUT = ("capturable", "differentiable")


class Rebuilt:
    """An optimizer of the script's own is the baseline's, if that is one process.

    The command's may have been built for its ranks.
    """

    def __init__(self, run: Recording, baseline: Recording | None, names: Sequence[str]) -> None:
        self.names = names
        self.firsts = {n: next(s for s in run.taken if n in s.stepped) for n in names}
        self._step = self._donor = self.firsts[names[0]]
        self._own = self._optimizer = _optimizer_of(self._step, names[0])
        self.is_own, self.name = self._own.stock is None, self._own.name
        if self.is_own and baseline and baseline.steps[0].process.ranks == 1:
            self._donor = next((s for s in baseline.taken if names[0] in s.stepped), self._donor)
            self._optimizer = _optimizer_of(self._donor, names[0])
        self.device = torch.device(self._own.device)
        self._run, self._new_state = run, list[str]()

    def steps_in(self, step: Step, name: str) -> bool:
        return name in step.stepped and _optimizer_of(step, name)[:2] == self._own[:2]

    def kernel_rounding(self, name: str) -> float:
        """A compiled Adam, a library's or torch's, has fp32 betas, so `1 - beta` loses digits."""
        is_a_librarys = self.name not in (self._own.stock, "Adam") and not self.is_own
        first = self.firsts[name]
        is_captured = first.stepped[name].settings[name].get("capturable")
        if not (is_a_librarys or is_captured or first.process.compiles_functions):
            return 0.0
        betas = self._settings(name).get("betas")
        return torch.finfo(torch.float32).eps / (1 - max(betas)) if betas else 0.0

    def go_to(self, step: Step, new_state: list[str]) -> None:
        """The next step has this one's settings, and for some parameters its state."""
        self._step, self._new_state = step, new_state

    def build(self, named: Iterable[tuple[str, Tensor]]) -> torch.optim.Optimizer:
        """A tensor that is no parameter's is treated as the first matrix is."""
        tensors = dict(named)
        matrix = max(
            self.names, key=lambda n: len(self.firsts[n].before.parts(n)[0].region.shape) == 2
        )
        groups: dict[object, tuple[str, list[Tensor]]] = {}
        for name, tensor in tensors.items():
            name = name if name in self.firsts else matrix
            groups.setdefault(self._group_of(name), (name, []))[1].append(tensor)
        optimizer = self._empty(tensors, [{"params": own} for _, own in groups.values()])

        def take_recorded(*call: object) -> None:
            for group, (name, _) in zip(optimizer.param_groups, groups.values(), strict=True):
                for key, value in self._settings(name).items():
                    # Some optimizers insist on a tensor for their learning rate.
                    is_a_tensor = isinstance(group.get(key), Tensor)
                    group[key] = torch.full_like(group[key], value) if is_a_tensor else value
            for name in self._new_state:
                if name in tensors:
                    optimizer.state[tensors[name]] = self._state(name, tensors[name])

        optimizer.register_step_pre_hook(take_recorded)
        return optimizer

    def _group_of(self, name: str) -> object:
        records = (step.stepped[name] for step in self._run.taken if name in step.stepped)
        return tuple((record.groups[name], repr(record.settings[name])) for record in records)

    def _settings(self, name: str) -> dict[str, Any]:
        step = self._step if name in self._step.stepped else self.firsts[name]
        donors = self._donor.stepped[name].settings[name] if name in self._donor.stepped else {}
        settings = donors | step.stepped[name].settings[name]
        return {key: value for key, value in settings.items() if key not in _LEFT_OUT}

    def _empty(self, tensors: Mapping[str, Tensor], groups: list[dict[str, Any]]) -> Any:
        if self._optimizer.stock:
            return getattr(torch.optim, self._optimizer.stock)(groups)
        if self._optimizer.pickled is None:
            raise TypeError("it holds something that cannot leave its process")
        process = self._donor.process
        sys.path += [entry for entry in process.path if entry not in sys.path]
        if process.ranks == 1 and process.has_process_group and not dist.is_initialized():
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        kind, attributes = _Unpickler(self._optimizer.pickled, tensors).load()
        optimizer = object.__new__(kind)
        groups = [attributes.get("defaults", {}) | group for group in groups]
        for group in groups:
            group.update({key: torch.tensor(0.0) for key in self._optimizer.tensor_settings})
        vars(optimizer).update(attributes, state=collections.defaultdict(dict), param_groups=groups)
        optimizer._patch_step_function()
        return optimizer

    def _state(self, name: str, like: Tensor) -> dict[str, Any]:
        step = self._step if self._optimizer.name == self._own.name else self._donor
        states = [
            own.state_before[name]
            for own in step.ranks.values()
            if name in own.before and name in own.state_before
        ]
        state = {
            key: _whole(step, [own[key] for own in states], like) for key in (states or [{}])[0]
        }
        if any(INSIDE in key for key in state):
            raise TypeError("it starts from a quantized state, which cannot be rebuilt")
        if self._optimizer.stock and "step" in state:
            on = like.device if self._settings(name).get("fused") else "cpu"
            state["step"] = torch.tensor(float(state["step"]), device=on)
        return state


def _optimizer_of(step: Step, name: str) -> Optimizer:
    return step.stepped[name].optimizers[name]


def _whole(step: Step, kept: list[Kept], like: Tensor) -> Any:
    if not isinstance(kept[0].value, Part):
        return kept[0].value
    parts = {each.value.region: each.value for each in reversed(kept)}
    whole = step.blobs.whole(list(parts.values())).clone()
    return whole.to(like.device) if whole.ndim else whole


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def persistent_load(self, name: str) -> Tensor:
        return self._tensors[name]
