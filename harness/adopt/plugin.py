"""Hands each collected test to the adapter that knows its kind, if `--dist-backend` is given."""

import sys
from collections.abc import Generator
from contextlib import suppress

import pytest

from harness.adopt import deepspeed_tests, torch_tests, torchrun_tests
from harness.adopt.adapter import Adapter, start_imports
from pytest_shardcheck.marker import ADOPTED_SIZES, is_dist

ADAPTERS: tuple[Adapter, ...] = (
    deepspeed_tests.DistributedTests(),
    torch_tests.MultiProcessTests(),
    torch_tests.ContinuousTests(),
    torch_tests.MultiThreadedTests(),
    torchrun_tests.TorchrunTests(),  # last, since it takes any test
)


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("dist_backend") or config.getoption("dist_torchrun"):
        config.pluginmanager.register(Adoption(config), "shardcheck-adoption")


class Adoption:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._patches = pytest.MonkeyPatch()
        self._has_started_imports = False
        config.add_cleanup(self._patches.undo)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        sys.meta_path.insert(0, self)
        try:
            return (yield)
        finally:
            with suppress(ValueError):
                sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Python calls this for each import. So the ranks' imports run beside pytest's own."""
        for adapter in ADAPTERS:
            if adapter.early_start and adapter.early_start.at_import_of == name:
                start_imports(self._config, adapter.early_start.libraries)

    def pytest_pycollect_makeitem(
        self, collector: pytest.Collector, name: str, obj: object
    ) -> None:
        deepspeed_tests.register_if_fixture(collector, name, obj)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Before -m selects, so that `-m dist` takes these tests too."""
        if not isinstance(item, pytest.Function):
            return
        for adapter in ADAPTERS:
            if adapter.recognizes(item):
                self._adopt(item, adapter)
                return

    def _adopt(self, item: pytest.Function, adapter: Adapter) -> None:
        adapter.install(item, self._patches)
        item.stash[ADOPTED_SIZES] = adapter.world_sizes(item)
        if not is_dist(item):
            timeout = self._config.getoption("dist_timeout") or adapter.timeout(item)
            item.add_marker(pytest.mark.dist(timeout=timeout))
        if not self._has_started_imports:
            self._has_started_imports = True
            start_imports(self._config, adapter.libraries(item))
