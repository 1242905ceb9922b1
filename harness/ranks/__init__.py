"""Starts, reuses, watches and stops the processes of a distributed test.

Importing this package does not import torch. Its functions are imported on first use, so that a
pytest run without dist tests does not wait for them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from harness.emulated.race import RacesFound
from harness.ranks.config import settings
from harness.ranks.errors import (
    BackendUnavailable,
    CannotPickle,
    NodesParted,
    NotEnoughDevices,
    PreloadFailed,
    RankDied,
    RankMisbehaved,
    RanksError,
    RanksTimedOut,
)

if TYPE_CHECKING:
    from harness.ranks.calls import (
        prestart,
        run_on_bare_ranks,
        run_on_ranks,
        shut_down,
        spawn,
        stop_pool,
    )
    from harness.ranks.devices import describe_devices, resolve_backend
    from harness.ranks.ports import free_port
    from harness.ranks.process_group import DistEnv, launch
    from harness.ranks.source_modules import source_of

__all__ = [
    "BackendUnavailable",
    "CannotPickle",
    "DistEnv",
    "NodesParted",
    "NotEnoughDevices",
    "PreloadFailed",
    "RacesFound",
    "RankDied",
    "RankMisbehaved",
    "RanksError",
    "RanksTimedOut",
    "describe_devices",
    "free_port",
    "launch",
    "prestart",
    "resolve_backend",
    "run_on_bare_ranks",
    "run_on_ranks",
    "settings",
    "shut_down",
    "source_of",
    "spawn",
    "stop_pool",
]

_NAMES_BY_MODULE = {
    "calls": ["prestart", "run_on_bare_ranks", "run_on_ranks", "shut_down", "spawn", "stop_pool"],
    "devices": ["describe_devices", "resolve_backend"],
    "ports": ["free_port"],
    "process_group": ["DistEnv", "launch"],
    "source_modules": ["source_of"],
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
