"""Starts, reuses, watches and stops the processes of a distributed test.

Importing this package does not import torch.
"""

from harness.ranks.calls import prestart, run_on_ranks, shut_down, spawn
from harness.ranks.config import settings
from harness.ranks.devices import describe_devices, resolve_backend
from harness.ranks.errors import (
    CannotPickle,
    NodesParted,
    NotEnoughDevices,
    PreloadFailed,
    RankDied,
    RankMisbehaved,
    RanksError,
    RanksTimedOut,
)
from harness.ranks.ports import free_port
from harness.ranks.process_group import DistEnv, launch

__all__ = [
    "CannotPickle",
    "DistEnv",
    "NodesParted",
    "NotEnoughDevices",
    "PreloadFailed",
    "RankDied",
    "RankMisbehaved",
    "RanksError",
    "RanksTimedOut",
    "describe_devices",
    "free_port",
    "launch",
    "prestart",
    "resolve_backend",
    "run_on_ranks",
    "settings",
    "shut_down",
    "spawn",
]
