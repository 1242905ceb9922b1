"""Loads `harness.plugin` at the first sign that a run uses it: a flag, an import or a dist test."""

import importlib.util
import os
import sys
from collections.abc import Generator
from pathlib import Path

import pytest

from pytest_shardcheck.asking import asks_for_dist
from pytest_shardcheck.marker import is_dist
from pytest_shardcheck.options import has_flags

_PLUGIN = "harness.plugin"
_OURS = Path(__file__).resolve().parents[1] / "harness" / "__init__.py"


def other_harness() -> str | None:
    """The project's own module that `import harness` leads to, if it does not lead to ours."""
    if "harness" in sys.modules:
        file = getattr(sys.modules["harness"], "__file__", None)
    else:
        file = getattr(importlib.util.find_spec("harness"), "origin", None)
    return None if file and Path(file).resolve() == _OURS else file or "a folder named harness"


def is_loaded(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin(_PLUGIN)


def require(config: pytest.Config) -> None:
    if is_loaded(config):
        return
    if other := other_harness():
        raise pytest.UsageError(f"{other} hides shardcheck's package `harness`: rename it")
    config.pluginmanager.import_plugin(_PLUGIN)


def _load_if_used(config: pytest.Config, is_used: bool = False) -> None:
    if not is_loaded(config) and (is_used or "harness" in sys.modules) and not other_harness():
        require(config)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest may ask torch for GPUs as it is imported."""
    if has_flags(flags := early_config.known_args_namespace):
        require(early_config)
        from harness.plugin.backend import emulate_if_asked

        emulate_if_asked(early_config, flags.dist_backend)
        if flags.dist_torchrun:
            from harness.adopt.torchrun_tests import start_early

            start_early(early_config)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if has_flags(config.option):
        require(config)
    is_one_of_several_nodes = os.environ.get("GROUP_WORLD_SIZE", "1") != "1"
    _load_if_used(config, is_one_of_several_nodes and bool(asks_for_dist(config)))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """A flag has loaded our package before the project's own could be found."""
    report = yield
    if report.failed and is_loaded(collector.config) and "from 'harness'" in report.longreprtext:
        hint = "E   `harness` is shardcheck's here: rename a module of yours that has this name"
        report.longrepr = f"{report.longreprtext}\n{hint}"
    return report


@pytest.hookimpl(trylast=True)  # after -k and -m, to count only what would have run
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    _load_if_used(config, any(map(is_dist, items)))
    if is_loaded(config):
        from harness.plugin.selection import deselect_unfit

        deselect_unfit(config, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    _load_if_used(item.config)  # an earlier test may have imported it as it ran
    yield from _skipping_without_devices()
    if any("world_size" in mark.kwargs for mark in item.iter_markers("dist")):
        require(item.config)  # or its body would run here, on no rank


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    __tracebackhide__ = True
    yield from _skipping_without_devices()


def _skipping_without_devices() -> Generator[None, None, None]:
    """Here, since the test at hand may be the first to import `harness`."""
    __tracebackhide__ = True
    try:
        yield
    except Exception as error:
        errors = sys.modules.get("harness.ranks.errors")
        if errors and isinstance(error, errors.NotEnoughDevices):
            raise pytest.skip.Exception(str(error), _use_item_location=True) from None
        raise
