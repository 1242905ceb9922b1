"""Importing this points ColossalAI's launching and test decorators at the harness's.

Its comparisons stay its own, so that a test asserts what it asserted before.
"""

from typing import Any

import colossalai
import colossalai.testing.utils
from colossalai.utils import set_seed

import harness

ADOPTED = (
    "clear_cache_before_run",
    "free_port",
    "parameterize",
    "rerun_if_address_is_in_use",
    "rerun_on_exception",
    "skip_if_not_enough_gpus",
    "spawn",
)


def launch(*arguments: Any, config: Any = None, **keywords: Any) -> None:
    """Tests for older releases pass a `config` first."""
    has_config = bool(arguments) and not isinstance(arguments[0], int)
    _launch(*arguments[has_config:], **keywords)


def _launch(
    rank: int,
    world_size: int,
    host: str,
    port: int,
    backend: str = "nccl",
    local_rank: int | None = None,
    seed: int = 1024,
    verbose: bool = True,
) -> None:
    """ColossalAI too ignores `backend`, and takes its accelerator's."""
    harness.launch(rank, world_size, port, host)
    set_seed(seed)


for name in ADOPTED:
    for module in (colossalai.testing, colossalai.testing.utils):
        setattr(module, name, getattr(harness, name))
colossalai.launch = colossalai.initialize.launch = launch
