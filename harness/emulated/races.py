"""Collects the races that emulated GPUs find, and keeps shardcheck's own work out of them.

All of it may be called in any process, with or without emulated GPUs and torch.
"""

import contextlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from harness.emulated import logs
from harness.emulated.race import Race, RacesFound, described, merged

SWITCH = "SHARDCHECK_RACES"
#: The file that a process adds each race to as it finds it, since the process may yet be killed.
LOG = "SHARDCHECK_RACE_LOG"

#: By the two places of each race that this process has reported, the callers that it had.
reported: dict[tuple[str, str], set[tuple[str, ...]]] = {}
#: Each says whether the running test's ledger waives a race.
waivers: list[Callable[[Race], bool]] = []


def are_sought() -> bool:
    return os.environ.get(SWITCH, "").strip().lower() not in ("0", "false", "no", "off")


def notes(backend: str) -> list[str]:
    """What a verdict must say, since agreement on emulated GPUs otherwise rules out races."""
    is_off = backend == "emulated" and not are_sought()
    return [f"races between streams were not looked for ({SWITCH}=0)"] if is_off else []


def _library() -> Any:
    return sys.modules.get("harness.emulated.library")


def _native() -> Any:
    return getattr(_library(), "native", None)


def start_afresh() -> None:
    """For a process that runs one test after another, each of which must hear of its own races."""
    if native := _native():
        native.detect_races(are_sought())
        native.forget_reports()
        reported.clear()


def finish_gpu_work() -> None:
    """Some races show only at a wait, and work that is left would race with the next test's."""
    if native := _native():
        for device in range(native.count_devices()):
            _library().ops.synchronize(device)


def raise_unless_waived(found: Sequence[Race]) -> None:
    """A waived race is only logged, so that the rest of its test is still checked."""
    if not all(any(waives(race) for waives in waivers) for race in found):
        raise RacesFound(found)
    for race in found:
        log(race)


def log_to(path: Path) -> None:
    os.environ[LOG] = str(path)


def log(race: Race) -> None:
    if not logs.append(LOG, race.to_json()):
        print(f"shardcheck: {race}", file=sys.stderr, flush=True)


def read_log(path: Path) -> list[Race]:
    return merged(map(Race.from_json, logs.lines(path)))


@contextlib.contextmanager
def collected() -> Iterator[list[Race]]:
    """Fills the list, at its end, with the new races of this process and its children."""
    found: list[Race] = []
    with logs.opened(LOG) as path:
        try:
            yield found
        except Exception:
            if earlier := read_log(path):  # one of which may be its cause
                print(f"shardcheck: before the error, {described(earlier)}", file=sys.stderr)
            raise
        finally:
            found += read_log(path)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """What this thread does in here raises no race, and its waits hide none."""
    native = _native()
    before = native and native.watch_thread(False)
    try:
        yield
    finally:
        if native:
            native.watch_thread(before)


@contextlib.contextmanager
def watching(is_watched: bool) -> Iterator[None]:
    """For all threads, and so for backward passes too."""
    native = _native()
    before = native and native.watch_process(is_watched)
    try:
        yield
    finally:
        if native:
            native.watch_process(before)


@contextlib.contextmanager
def as_one_kernel(name: str, reads: Sequence[Any], writes: Sequence[Any]) -> Iterator[None]:
    """For what stands in for a CUDA kernel, and goes through the CPU where that would not."""
    _library().ops.note_kernel(name, reads, writes)
    with unwatched():
        yield


def watch_kernels(module: Any) -> Any:
    """Returns this compiled module, whose use of pinned memory torch would not see."""
    if _library() and not hasattr(module, "are_kernels_watched"):
        classes = [value for value in vars(module).values() if isinstance(value, type)]
        for owner in (module, *classes):
            for name, value in list(vars(owner).items()):
                if not name.startswith("_") and inspect.isroutine(value):
                    setattr(owner, name, _watched_kernel(value, name))
        module.are_kernels_watched = True
    return module


def _watched_kernel(kernel: Callable[..., Any], name: str) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        result = kernel(*arguments, **keywords)
        for argument in (*arguments, *keywords.values()):
            if hasattr(argument, "untyped_storage"):
                _library().ops.host_used(argument, name)
        return result

    return call
