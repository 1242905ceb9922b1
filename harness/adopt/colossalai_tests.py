"""Runs the tests that are written for `colossalai.testing` on our ranks.

`--dist-backend` asks for that, and so does `-p harness.adopt_colossalai`. ColossalAI's `spawn` is
then ours. Its ranks are forks of a server that has imported the test's file, which is itself a
fork of one that has imported ColossalAI.
"""

import ast
import functools
import gc
import importlib.util
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

import pytest

from harness import ranks
from harness.adopt.adapter import start_imports
from harness.startup.imports import import_after
from pytest_shardcheck.marker import is_dist

_PLUGIN = "harness.adopt_colossalai"
_THEIR_HELPERS = "colossalai.testing"
# Nearly every test file imports this, and it brings in transformers and most of ColossalAI.
_SLOW_IMPORT = "colossalai.booster"

_IS_ADOPTED = pytest.StashKey[bool]()


def _patching_modules() -> tuple[str, ...]:
    """Those whose import makes ColossalAI run on this backend's ranks."""
    if ranks.resolve_backend() == "gloo":
        return f"{_PLUGIN}.patches", f"{_PLUGIN}.cuda_on_cpu"
    return (f"{_PLUGIN}.patches",)


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("dist_backend"):
        import_after(_THEIR_HELPERS, f"{_PLUGIN}.patches")


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    """With -p, tests that run in pytest's own process get the CPU for a GPU too."""
    plugins = session.config.pluginmanager
    if plugins.has_plugin(_PLUGIN) and not plugins.has_plugin("dsession"):  # xdist's controller
        start_imports(session.config, _libraries())
        for module in _patching_modules():
            importlib.import_module(module)


def pytest_collectstart(collector: pytest.Collector) -> None:
    if isinstance(collector, pytest.Module) and _adopts(collector):
        start_imports(collector.config, _libraries())


def _libraries() -> tuple[str, ...]:
    return *_patching_modules(), _SLOW_IMPORT


def pytest_collection_finish(session: pytest.Session) -> None:
    """After -m has selected, because ColossalAI has a meaning of its own for `dist`."""
    adopted = [
        item for item in session.items if isinstance(item, pytest.Function) and _adopts(item)
    ]
    for item in adopted:
        item.stash[_IS_ADOPTED] = True
        if not is_dist(item):  # so that the summary and the stored results have it
            item.add_marker("dist")
    if adopted:
        gc.freeze()  # ColossalAI collects garbage before each test, and would search all imports


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """Its fixtures may call `spawn` too."""
    preload = ranks.settings.spawn_preload
    if isinstance(item, pytest.Function) and _IS_ADOPTED in item.stash:
        preload = (*_patching_modules(), _SLOW_IMPORT, ranks.source_of(item.module.__name__))
    with ranks.settings.overridden(spawn_preload=preload):
        return (yield)


def _adopts(node: pytest.Module | pytest.Function) -> bool:
    if node.config.pluginmanager.has_plugin(_PLUGIN):
        return True
    return bool(node.config.getoption("dist_backend")) and _imports_their_helpers(node.path)


@functools.cache
def _imports_their_helpers(file: Path) -> bool:
    text = file.read_bytes()
    if b"colossalai" not in text or importlib.util.find_spec("colossalai") is None:
        return False
    imported = []
    with suppress(SyntaxError):  # which pytest reports
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                imported += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                imported += [f"{node.module}.{alias.name}" for alias in node.names]
    return any(f"{name}.".startswith(f"{_THEIR_HELPERS}.") for name in imported)
