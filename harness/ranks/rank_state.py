"""Gives each call on a rank the same start, whatever the call before it changed."""

import gc
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import Any

from harness.ranks import line_coverage
from harness.ranks.config import settings
from harness.ranks.wire import Context

#: How to read a setting, and how to write it.
_Switch = tuple[Callable[[], Any], Callable[[Any], Any]]


class ImportEffects:
    """What preloaded modules added to the environment and ``sys.path``, and go on relying on."""

    def __init__(self) -> None:
        self.environment: dict[str, str] = {}
        self.path: list[str] = []
        #: If an import has seeded torch, the state of Python's generator, which a fork loses.
        self.seeded_random_state: tuple[Any, ...] | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        environment, path, seed = dict(os.environ), list(sys.path), _torch_seed()
        yield
        if seed is not None and _torch_seed() != seed:
            self.seeded_random_state = random.getstate()
        self.environment.update(os.environ.items() - environment.items())
        self.path += [entry for entry in sys.path if entry not in path]


import_effects = ImportEffects()


def _torch_seed() -> int | None:
    torch = sys.modules.get("torch")
    return torch.initial_seed() if torch else None


def current_context() -> Context:
    process = dict(os.environ), os.getcwd(), list(sys.path), list(sys.argv)
    return Context(*process, settings, os.getpid(), line_coverage.parents_arguments())


def inherit(context: Context, rank_variables: dict[str, str]) -> None:
    wanted = {**import_effects.environment, **context.environment, **rank_variables}
    # Under torchrun this would send ranks looking for the agent's store on our port.
    wanted.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    current = dict(os.environ)
    for name in current.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted.items() - current.items())
    os.chdir(context.directory)
    sys.path[:] = context.path + import_effects.path
    sys.argv[:] = context.argv
    for setting in fields(settings):
        setattr(settings, setting.name, getattr(context.settings, setting.name))


def seed_generators(seed: int) -> None:
    import torch

    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    # torch.manual_seed would queue a callback for every absent device type, on every call.
    torch.default_generator.manual_seed(seed)
    if torch.backends.cuda.is_built():  # this does not start CUDA, which the call may do later
        torch.cuda.manual_seed_all(seed)


def seed_as_a_new_process(rank: int) -> None:
    """Each process has other numbers, unless the modules that it imports set a seed."""
    if import_effects.seeded_random_state is None:
        seed_generators(rank)
    else:
        random.setstate(import_effects.seeded_random_state)


class TorchFlags:
    """The process-wide switches of torch and of the collector, as they were when this was made."""

    def __init__(self) -> None:
        self._saved = [(read, write, read()) for read, write in _switches()]

    def restore(self) -> None:
        for read, write, value in self._saved:
            if read() != value:
                write(value)


def _switches() -> list[_Switch]:
    import torch

    def attribute(owner: Any, name: str) -> _Switch:
        return partial(getattr, owner, name), partial(setattr, owner, name)

    switches: list[_Switch] = [
        (gc.get_threshold, lambda thresholds: gc.set_threshold(*thresholds)),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.get_default_dtype, torch.set_default_dtype),
        # None removes the mode that set_default_device installs, where "cpu" would keep it.
        (torch.get_default_device, lambda _: torch.set_default_device(None)),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        attribute(torch.backends.cudnn, "enabled"),
        attribute(torch.backends.cudnn, "benchmark"),
        attribute(torch.backends.cudnn, "deterministic"),
        attribute(torch.backends.cudnn, "allow_tf32"),
        attribute(torch.backends.mkldnn, "enabled"),
    ]
    if torch.cuda.is_initialized():
        switches.append((torch.cuda.current_device, torch.cuda.set_device))
    return switches
