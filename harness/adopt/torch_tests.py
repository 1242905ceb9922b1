"""Adopts the distributed test cases of `torch.testing._internal`.

All of them, `FSDPTest` and `DTensorTestBase` too, derive from three launchers in
`common_distributed`. unittest still runs `setUp`, the test and `tearDown` in pytest's process,
where the test only waits for the ranks. We replace that wait with a call on our ranks. A class that
overrides a part which we would bypass keeps torch's launcher.

A rank returns its reason to skip, and does not raise it. So all ranks run to their end, and a
late failure is not lost.
"""

import multiprocessing
import os
import sys
import tempfile
import unittest
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import pytest

from harness import ranks
from harness.adopt.adapter import Adapter, EarlyStart, run_on_ranks

__tracebackhide__ = True

_COMMON = "torch.testing._internal.common_distributed"


class _TorchAdapter(Adapter):
    early_start = EarlyStart(at_import_of=_COMMON, libraries=(__name__, _COMMON))
    launcher_name: str
    #: The launcher's methods that our ranks make no use of.
    bypassed: tuple[str, ...]

    @property
    def launcher(self) -> Any:
        return getattr(sys.modules.get(_COMMON), self.launcher_name, None)

    def recognizes(self, item: pytest.Function) -> bool:
        if not (self.launcher and item.cls and issubclass(item.cls, self.launcher)):
            return False
        return self.can_run(item.cls)

    def can_run(self, test_class: type) -> bool:
        subclasses = test_class.__mro__[: test_class.__mro__.index(self.launcher)]
        is_overridden = any(name in vars(cls) for cls in subclasses for name in self.bypassed)
        return not is_overridden and all(hasattr(self.launcher, name) for name in self.bypassed)

    def libraries(self, item: pytest.Function) -> tuple[str, ...]:
        return __name__, _COMMON

    def world_sizes(self, item: pytest.Function) -> list[int]:
        try:
            size = int(item.instance.world_size)
        except Exception:  # a property that needs `setUp`
            return []
        return [size if size > 0 else sys.modules["torch"].cuda.device_count()]

    def timeout(self, item: pytest.Function) -> float | None:
        return float(sys.modules[_COMMON].get_timeout(item.name))


class MultiProcessTests(_TorchAdapter):
    """`MultiProcessTestCase` starts its processes in `setUp`, and the test joins them."""

    launcher_name = "MultiProcessTestCase"
    bypassed = ("join_or_run", "_start_processes", "_join_processes", "_check_return_codes")

    def install(self, item: pytest.Function, patches: pytest.MonkeyPatch) -> None:
        if self.launcher._join_processes.__module__ == __name__:
            return
        spawn, join = self.launcher._spawn_processes, self.launcher._join_processes

        def spawn_later(test: Any) -> None:
            if self.can_run(type(test)):
                test._environment_of_ranks = dict(os.environ)
            else:
                spawn(test)

        def run_and_join(test: Any, method: Callable[[], None]) -> None:
            environment = vars(test).pop("_environment_of_ranks", None)
            if environment is None:
                join(test, method)
                return
            with mock.patch.dict(os.environ, environment, clear=True):
                if _expects_processes_to_die(test, method):
                    spawn(test)
                    join(test, method)
                    return
                options = {"fake_pg": getattr(test, "fake_pg", False)}
                arguments = test._current_test_name(), test.file_name, options
                _call(_run_in_process, type(test), *arguments, world_size=int(test.world_size))

        patches.setattr(self.launcher, "_spawn_processes", spawn_later)
        patches.setattr(self.launcher, "_join_processes", run_and_join)


class ContinuousTests(_TorchAdapter):
    """`MultiProcContinuousTest` keeps its processes, and their process group, for a whole class."""

    launcher_name = "MultiProcContinuousTest"
    bypassed = ("_worker_loop", "_spawn_processes")

    def install(self, item: pytest.Function, patches: pytest.MonkeyPatch) -> None:
        if self.launcher._spawn_processes.__module__ == __name__:
            return
        spawn = self.launcher._spawn_processes.__func__

        def spawn_later(test_class: Any, world_size: int) -> None:
            if not self.can_run(test_class):
                spawn(test_class, world_size)
                return
            workers = _Workers(test_class, int(world_size))
            test_class.processes = test_class.task_queues = test_class.completion_queues = [workers]
            test_class.rdvz_file = workers.new_store_file()

        patches.setattr(self.launcher, "_spawn_processes", classmethod(spawn_later))


class MultiThreadedTests(_TorchAdapter):
    """The ranks of `MultiThreadedTestCase` are threads. They all run in one process of ours."""

    launcher_name = "MultiThreadedTestCase"
    bypassed = ("join_or_run", "_spawn_threads", "_join_threads")

    def install(self, item: pytest.Function, patches: pytest.MonkeyPatch) -> None:
        if self.launcher._spawn_threads.__module__ == __name__:
            return
        spawn, join = self.launcher._spawn_threads, self.launcher._join_threads.__func__

        def spawn_later(test: Any) -> None:
            if self.can_run(type(test)):
                test.threads = _ThreadsToStart(test._current_test_name)
            else:
                spawn(test)

        def run_and_join(test_class: type, threads: list[Any], method: Callable[[], None]) -> None:
            if isinstance(threads, _ThreadsToStart):
                _call(_run_threads, test_class, threads.test_name, world_size=1)
            else:
                join(test_class, threads, method)

        patches.setattr(self.launcher, "_spawn_threads", spawn_later)
        patches.setattr(self.launcher, "_join_threads", classmethod(run_and_join))


class _ThreadsToStart(list[Any]):
    def __init__(self, test_name: str) -> None:
        self.test_name = test_name


class _Workers:
    """Stands for all of a continuous class's processes, and for their queues in both directions.

    After a failure torch skips the rest of the class, as its processes may be out of step. That
    needs a failure from the queue. We raise ours, and the next test gets new ranks.
    """

    def __init__(self, test_class: Any, world_size: int) -> None:
        self._class, self._world_size = test_class, world_size
        self._folder = tempfile.TemporaryDirectory(prefix="shardcheck-stores-")
        self._test_id: str | None = None

    def new_store_file(self) -> str:
        with tempfile.NamedTemporaryFile(dir=self._folder.name, delete=False) as file:
            return file.name

    def put(self, test_id: str | None) -> None:
        self._test_id = test_id

    def get(self, timeout: float | None = None) -> str | None:
        arguments = self._test_id, self._world_size, self.new_store_file()
        pool = self._folder.name
        _call(_run_continuing, self._class, *arguments, world_size=self._world_size, pool=pool)
        return self._test_id

    def join(self) -> None:
        ranks.stop_pool(self._folder.name)
        self._folder.cleanup()
        self._class._processes_spawned = False  # or a subclass would take these for its own


def _expects_processes_to_die(test: Any, method: Callable[[], None]) -> bool:
    """As those of NCCL's watchdog do. To us a dead rank is a failure, so torch must judge them."""
    lists = ("skip_return_code_checks", "special_return_code_checks")
    return any(method in getattr(test, name, ()) for name in lists)


def _call(
    run: Callable[..., None],
    test_class: type,
    *arguments: Any,
    world_size: int,
    pool: str | None = None,
) -> None:
    # Such as common_fsdp, which many files share.
    bases = [cls.__module__ for cls in reversed(test_class.__mro__)]
    shared = [name for name in bases if name.startswith("torch.") and name != test_class.__module__]
    skips = run_on_ranks(
        _reason_to_skip,
        run,
        test_class,
        *arguments,
        world_size=world_size,
        libraries=tuple(dict.fromkeys([__name__, _COMMON, *shared[shared.index(_COMMON) :]])),
        test_class=test_class,
        pool=pool,
    )
    for reason in skips:
        if reason is not None:
            raise unittest.SkipTest(reason)


def _reason_to_skip(rank: int, port: int, run: Callable[..., None], *arguments: Any) -> str | None:
    """Runs on each rank. torch's processes tell a failure or a skip by their exit code."""
    multiprocessing.set_start_method("spawn", force=True)  # for the test's own processes
    common = sys.modules[_COMMON]
    try:
        run(rank, *arguments)
        return None
    except unittest.SkipTest as skip:
        return str(skip)
    except SystemExit as caught:
        ending = caught
    cause = ending.__context__  # what `run_test` had caught
    for skip_code in common.TEST_SKIPS.values():
        if ending.code == skip_code.exit_code:
            return str(cause) if isinstance(cause, unittest.SkipTest) else str(skip_code.message)
    raise cause or ending


class _PipeToNobody(Connection):
    """`run_test` sends a failure's traceback through it, and we have the exception itself."""

    def send(self, traceback: Any) -> None:
        pass


def _run_in_process(
    rank: int, test_class: Any, test_name: str, store_file: str, options: dict[str, Any]
) -> None:
    import torch

    # Its handlers would take the signal by which we ask a hanging rank for its stacks.
    vars(torch._C)["_set_print_stack_traces_on_fatal_signal"] = lambda is_on: None
    readable, _left_open = os.pipe()
    try:
        test_class._run(rank, test_name, store_file, _PipeToNobody(readable), **options)
    except SystemExit as ending:
        if ending.code:
            raise


def _run_continuing(
    rank: int, test_class: Any, test_id: str, world_size: int, store_file: str
) -> None:
    if not vars(test_class).get("_has_joined"):
        test_class.rank, test_class.world_size = rank, world_size
        test_class._init_pg(rank, world_size, store_file)
        test_class._has_joined = True
    test_class._run_test_given_id(test_id)


def _run_threads(rank: int, test_class: Any, test_name: str) -> None:
    """The launcher is not patched here, so this starts the threads. `debug` lets errors through."""
    test_class.setUpClass()
    try:
        test_class(test_name).debug()
    finally:
        test_class.tearDownClass()
