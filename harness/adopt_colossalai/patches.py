"""Importing this points ColossalAI's launching and test decorators at the harness's.

Its comparisons stay its own, so that a test asserts what it asserted before.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import colossalai
from colossalai import testing
from colossalai.utils import set_seed

import harness

__tracebackhide__ = True

ADOPTED = (
    "free_port",
    "parameterize",
    "rerun_if_address_is_in_use",
    "rerun_on_exception",
    "skip_if_not_enough_gpus",
    "spawn",
)


def clear_cache_before_run() -> Callable[[Callable[..., Any]], Callable[..., None]]:
    """ColossalAI's drops what the function returns, and some tests pass only because of that.

    They catch an error and return its text. So this drops it too, but says what it was.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., None]:
        with_clear_cache = harness.clear_cache_before_run()(function)

        @functools.wraps(function)
        def without_result(*arguments: Any, **keywords: Any) -> None:
            result = with_clear_cache(*arguments, **keywords)
            if isinstance(result, str):
                dropped = f"as in ColossalAI, clear_cache_before_run drops the result {result!r}"
                warnings.warn(dropped, stacklevel=2)

        return without_result

    return decorate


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


for module in (testing, testing.utils):
    module.clear_cache_before_run = clear_cache_before_run
    for name in ADOPTED:
        setattr(module, name, getattr(harness, name))
colossalai.launch = colossalai.initialize.launch = launch
