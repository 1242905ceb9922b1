"""Adopts DeepSpeed's `DistributedTest` and `DistributedFixture`.

They are in DeepSpeed's tests/unit/common.py, which is not installed: other projects copy it, from
any release and under any name. So we know them by their attributes. The project's conftest still
calls each test, and the class still finds its fixtures and world sizes. Only `_launch_procs` is
ours. On each rank it calls the class's own entry point, whose parameters differ between releases.
"""

import inspect
import multiprocessing
import os
import queue
import sys
import tempfile
from typing import Any, NamedTuple

import pytest

from harness import ranks
from harness.adopt.adapter import Adapter, EarlyStart, defining_class, run_on_ranks
from harness.ranks.devices import gpu_names
from pytest_shardcheck.marker import parameters

__tracebackhide__ = True

_ENTRY_POINTS = ("_dist_run", "_dist_init")  # the second in older releases
_KNOWN_PARAMETERS = {"self", "local_rank", "num_procs", "master_port", "init_method", "skip_msg"}


#: What `cpuinfo` has answered on a rank. It takes over a second, and each CPU optimizer asks.
_cpu_description: str | None = None


class _Ending(NamedTuple):
    reason_to_skip: str | None
    cpu_description: str | None


class DistributedTests(Adapter):
    early_start = EarlyStart(at_import_of="deepspeed.ops", libraries=(__name__, "deepspeed"))

    def recognizes(self, item: pytest.Function) -> bool:
        return bool(_classes_of(item))

    def install(self, item: pytest.Function, patches: pytest.MonkeyPatch) -> None:
        replacements = {
            "_launch_procs": _launch_if_gpus_suffice,
            # A test's class may call these itself, to run more ranks than there are GPUs.
            "_launch_daemonic_procs": _launch,
            "_launch_non_daemonic_procs": _launch,
            "_launch_with_file_store": _launch_each_size,
        }
        for test_class in _classes_of(item):
            launcher = defining_class(test_class, "_launch_procs")
            for name, replacement in replacements.items():
                if vars(launcher).get(name, replacement) is not replacement:
                    patches.setattr(launcher, name, replacement)

    def libraries(self, item: pytest.Function) -> tuple[str, ...]:
        return _libraries()

    def world_sizes(self, item: pytest.Function) -> list[int]:
        sizes: list[Any] = []
        for test_class in _classes_of(item):
            size = test_class.world_size
            if test_class is item.cls:
                mark = item.get_closest_marker("world_size")
                size = mark.args[0] if mark else parameters(item).get("world_size", size)
            sizes += size if isinstance(size, list | tuple) else [size]
        return [size for size in sizes if isinstance(size, int)]

    def timeout(self, item: pytest.Function) -> float | None:
        return getattr(_classes_of(item)[0], "exec_timeout", None)


def register_if_fixture(collector: pytest.Collector, name: str, value: Any) -> None:
    """From 8.4 on, pytest overlooks the attribute by which these classes pass for fixtures."""
    if pytest.version_tuple < (8, 4) or not _is_ours_to_run(value, "is_dist_fixture"):
        return
    if hasattr(pytest, "register_fixture"):
        pytest.register_fixture(name=name, func=value, node=collector)
    else:
        fixtures: Any = collector.session._fixturemanager
        fixtures._register_fixture(name=name, func=value, nodeid=collector.nodeid)


def _classes_of(item: pytest.Function) -> list[Any]:
    """The test's class, and those of its fixtures, if they launch processes."""
    classes: list[Any] = [item.cls] if _is_ours_to_run(item.cls, "is_dist_test") else []
    for definitions in item._fixtureinfo.name2fixturedefs.values():
        classes += [d.func for d in definitions if _is_ours_to_run(d.func, "is_dist_fixture")]
    return classes


def _is_ours_to_run(value: Any, flag: str) -> bool:
    """A copy whose ranks take other parameters keeps its own launcher."""
    # A test file may hold anything, such as transformers' placeholders, whose attributes raise.
    if not issubclass(type(value), type) or inspect.getattr_static(value, flag, None) is not True:
        return False
    entry_point = _entry_point(value)
    if entry_point is None or not hasattr(value, "_launch_procs"):
        return False
    return set(inspect.signature(entry_point).parameters) <= _KNOWN_PARAMETERS


def _entry_point(test: Any) -> Any:
    return next((getattr(test, name) for name in _ENTRY_POINTS if hasattr(test, name)), None)


def _libraries() -> tuple[str, ...]:
    return (__name__, "deepspeed") if "deepspeed" in sys.modules else (__name__,)


def _launch_each_size(test: Any, request: pytest.FixtureRequest, world_size: Any) -> None:
    """DeepSpeed's sleeps for half a second after each, for its processes to end. Ours have."""
    folder = request.getfixturevalue("tmpdir")
    for size in [world_size] if isinstance(world_size, int) else world_size:
        with tempfile.NamedTemporaryFile(dir=folder, suffix="_filestore", delete=False) as store:
            test._launch_procs(size, f"file://{store.name}")


def _launch_if_gpus_suffice(test: Any, world_size: int, init_method: str | None = None) -> None:
    """On the CPU, DeepSpeed would count each socket as a device. There we run any number."""
    if ranks.resolve_backend() != "gloo" and (gpus := len(gpu_names())) < world_size:
        pytest.skip(f"it needs {world_size} GPUs, and there are {gpus}")
    _launch(test, world_size, init_method)


def _launch(test: Any, world_size: int, init_method: str | None = None) -> None:
    global _cpu_description
    pool = type(test).__qualname__ if _reuses_ranks(test) else None
    endings = run_on_ranks(
        _run,
        test,
        world_size,
        init_method,
        _cpu_description,
        world_size=world_size,
        libraries=_libraries(),
        test_class=type(test),
        pool=pool,
    )
    _cpu_description = endings[0].cpu_description
    skips = [ending.reason_to_skip for ending in endings]
    reasons = [reason for reason in skips if reason is not None]
    if len(set(skips)) > 1 and _has_a_pool(test):
        if pool:
            ranks.stop_pool(pool)
        pytest.fail(f"the ranks must all skip for one reason, or none: {skips}", pytrace=False)
    if reasons:
        raise pytest.skip.Exception(reasons[0], _use_item_location=True)


def _has_a_pool(test: Any) -> bool:
    """Whether its launcher would keep the processes after the test, and compare their skips."""
    return hasattr(test, "_dist_destroy") and not getattr(test, "non_daemonic_procs", False)


def _reuses_ranks(test: Any) -> bool:
    is_forbidden = os.environ.get("DS_DISABLE_REUSE_DIST_ENV") == "1"
    return getattr(test, "reuse_dist_env", False) and _has_a_pool(test) and not is_forbidden


def _run(
    rank: int,
    port: int,
    test: Any,
    world_size: int,
    init_method: str | None,
    cpu_description: str | None,
) -> _Ending:
    """Runs on each rank."""
    multiprocessing.set_start_method("forkserver", force=True)  # for the test's own processes
    _describe_cpu_once(cpu_description)
    reason_to_skip = _call_entry_point(rank, port, test, world_size, init_method)
    return _Ending(reason_to_skip, _cpu_description)


def _describe_cpu_once(known: str | None) -> None:
    global _cpu_description
    _cpu_description = known
    cpuinfo: Any = sys.modules.get("cpuinfo.cpuinfo")
    describe = getattr(cpuinfo, "get_cpu_info_json", None)
    if describe is None or describe.__module__ == __name__:
        return

    def describe_once() -> str:
        global _cpu_description
        _cpu_description = _cpu_description or str(describe())
        return _cpu_description

    cpuinfo.get_cpu_info_json = describe_once


def _call_entry_point(
    rank: int, port: int, test: Any, world_size: int, init_method: str | None
) -> str | None:
    """Returns this rank's reason if it skipped the test."""
    skips: queue.SimpleQueue[str] = queue.SimpleQueue()
    known = {
        "local_rank": rank,
        "num_procs": world_size,
        "master_port": str(port),
        "init_method": init_method,
        "skip_msg": skips,
    }
    entry_point = _entry_point(test)
    # This keeps xdist's workers apart by rotating the GPUs, and would leave the leased ones.
    entry_point.__globals__["set_accelerator_visible"] = lambda: None
    arguments = {name: known[name] for name in inspect.signature(entry_point).parameters}
    returned = entry_point(**arguments)
    if _has_a_pool(test) and not _reuses_ranks(test):
        test._dist_destroy()
    # The reason is either put in the queue, or returned in its place. Without a queue, "" is none.
    if isinstance(returned, str) and (returned or "skip_msg" in arguments):
        return returned
    return None if skips.empty() else skips.get()
