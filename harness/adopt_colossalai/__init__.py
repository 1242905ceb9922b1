"""`pytest -p harness.adopt_colossalai` runs tests written for ColossalAI on this launcher."""

import importlib.util
from contextlib import ExitStack

import pytest

from harness import ranks
from harness.emulated import stand_ins

pytest_plugins = ["harness.plugin"]

_PATCHES = "harness.adopt_colossalai.patches"


def pytest_configure(config: pytest.Config) -> None:
    if importlib.util.find_spec("colossalai") is None:
        raise pytest.UsageError("harness.adopt_colossalai needs ColossalAI: pip install colossalai")
    config.addinivalue_line("markers", "largedist: ColossalAI's mark for tests on many GPUs")


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    """After the flags have been read, and before a test file imports anything."""
    if session.config.pluginmanager.has_plugin("dsession"):  # xdist's controller runs no test
        return
    cleanup = ExitStack()
    session.config.add_cleanup(cleanup.close)
    preload: tuple[str, ...] = (_PATCHES,)
    if ranks.resolve_backend() == "gloo":
        preload += ("harness.adopt_colossalai.cuda_on_cpu",)
    cleanup.enter_context(ranks.settings.overridden(spawn_preload=preload))
    ranks.prestart(preload)
    for module in preload:
        importlib.import_module(module)


@pytest.hookimpl(trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    item.user_properties += [("shardcheck.stand_in", name) for name in stand_ins.in_use()]
