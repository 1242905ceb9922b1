"""`--dist-torchrun N`: runs a suite that was written for `torchrun --nproc-per-node N -m pytest`.

Such tests are not marked, and their files and fixtures read `RANK` as they please. So each of N
forked ranks holds a whole pytest session of its own (see `torchrun_session`). This process collects
the same tests as if it were rank 0, runs none of their fixtures, and has the ranks run them one by
one. The ranks live on from test to test until one fails, or until they are worn out.
"""

import os
from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import pytest

from harness import ranks
from harness.adopt.adapter import Adapter, note_backend
from harness.adopt.shared_imports import ImportWatch
from harness.adopt.torchrun_session import Outcome, Step, run_step, torchrun_variables

__tracebackhide__ = True

_PLUGIN = "shardcheck-torchrun"
_POOL = "torchrun"
_FIRST_IMPORTS = ("torch",)
_DECIDED_ON_RANKS = ("skip", "skipif", "xfail")


class TorchrunTests(Adapter):
    """It takes every test that no other adapter knows, and whose marker gives no world size."""

    def recognizes(self, item: pytest.Function) -> bool:
        has_ranks = any("world_size" in mark.kwargs for mark in item.iter_markers("dist"))
        return item.config.pluginmanager.has_plugin(_PLUGIN) and not has_ranks

    def install(self, item: pytest.Function, patches: pytest.MonkeyPatch) -> None:
        launcher: Any = item.config.pluginmanager.get_plugin(_PLUGIN)
        launcher.take_over(item)

    def libraries(self, item: pytest.Function) -> tuple[str, ...]:
        return _FIRST_IMPORTS

    def world_sizes(self, item: pytest.Function) -> list[int]:
        return [item.config.getoption("dist_torchrun")]


def start_early(config: pytest.Config) -> None:
    """Before any conftest is imported."""
    config.pluginmanager.register(_Launcher(config), _PLUGIN)


class _Launcher:
    def __init__(self, config: pytest.Config) -> None:
        self._world_size = config.known_args_namespace.dist_torchrun
        self._variables = torchrun_variables(rank=0, world_size=self._world_size, port=0)
        self._tests: set[pytest.Function] = set()
        self._next_test: pytest.Item | None = None
        self._are_worn_out = False
        self._files_begun: set[Path] = set()
        self._files_to_come: list[Path] = []
        self._preload: tuple[str, ...] = _FIRST_IMPORTS

        patches = pytest.MonkeyPatch()
        config.add_cleanup(patches.undo)
        self._stand_in_for_the_peers(patches)
        for name, value in self._variables.items():
            patches.setenv(name, value)
        self._watch = ImportWatch(self._variables)
        config.add_cleanup(self._watch.stop)

    def _stand_in_for_the_peers(self, patches: pytest.MonkeyPatch) -> None:
        """A conftest may join its process group at once, and would wait here for ever."""
        import torch.distributed as dist
        from torch.distributed import device_mesh, distributed_c10d

        join = dist.init_process_group

        def join_fake_group(*args: Any, **kwargs: Any) -> None:
            self._watch.note_dependence_on_rank()
            self._watch.stop()  # from now on, any import may ask the group for its rank
            from torch.testing._internal.distributed.fake_pg import FakeStore

            join("fake", rank=0, world_size=self._world_size, store=FakeStore())

        for module in (dist, distributed_c10d, device_mesh):
            patches.setattr(module, "init_process_group", join_fake_group, raising=False)

    def take_over(self, item: pytest.Function) -> None:
        """Its fixtures run on the ranks alone, and each rank decides on its marks by itself."""
        all_marks = item.iter_markers

        def other_marks(name: str | None = None) -> Iterator[pytest.Mark]:
            return iter(()) if name in _DECIDED_ON_RANKS else all_marks(name)

        vars(item).update(setup=_nothing, teardown=_nothing, runtest=partial(self._run, item))
        vars(item).update(iter_markers=other_marks)
        self._tests.add(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._watch.stop()
        plugins = session.config.pluginmanager.get_plugins()
        modules = [plugin for plugin in plugins if isinstance(plugin, ModuleType)]
        of_pytest = {module.__name__ for module in modules if module.__name__.endswith("conftest")}
        of_pytest |= {item.module.__name__ for item in self._tests}
        self._preload = tuple(dict.fromkeys([*_FIRST_IMPORTS, *self._watch.shared(of_pytest)]))
        self._files_to_come = [item.path for item in session.items]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        self._next_test = nextitem if nextitem in self._tests else None
        self._files_begun.add(item.path)
        try:
            return (yield)
        finally:
            self._files_to_come.remove(item.path)

    def _run(self, item: pytest.Item) -> None:
        next_test = None if ranks.settings.fresh or self._are_worn_out else self._next_test
        self._are_worn_out = False
        step = Step(
            world_size=self._world_size,
            command_line=tuple(map(str, item.config.invocation_params.args)),
            test=item.nodeid,
            next_test=next_test.nodeid if next_test else None,
            finished_files=frozenset(self._files_begun.difference(self._files_to_come)),
        )
        note_backend()
        with mock.patch.dict(os.environ):
            for name in self._variables:  # which the fork server must not see
                os.environ.pop(name, None)
            outcomes = self._run_on_ranks(step)
        if next_test is None:
            ranks.stop_pool(_POOL)
        else:
            self._are_worn_out = any(outcome.is_worn_out for outcome in outcomes)
        if all(outcome.skip_reason is not None for outcome in outcomes):
            raise pytest.skip.Exception(outcomes[0].skip_reason or "", _use_item_location=True)

    def _run_on_ranks(self, step: Step) -> list[Outcome]:
        try:
            return ranks.run_on_bare_ranks(
                run_step, step, world_size=self._world_size, preload=self._preload, pool=_POOL
            )
        except ranks.PreloadFailed:
            if self._preload == _FIRST_IMPORTS:
                raise
        self._preload = _FIRST_IMPORTS  # a library needs what a conftest does before its import
        return self._run_on_ranks(step)


def _nothing() -> None:
    pass
