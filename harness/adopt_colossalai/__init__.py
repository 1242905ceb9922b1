"""`pytest -p harness.adopt_colossalai` takes every test of the run for one of ColossalAI's.

harness/adopt/colossalai_tests.py runs them, with the patches of this package.
"""

import importlib.util

import pytest

from harness.emulated import stand_ins

pytest_plugins = ["harness.plugin"]


def pytest_configure(config: pytest.Config) -> None:
    if importlib.util.find_spec("colossalai") is None:
        raise pytest.UsageError("harness.adopt_colossalai needs ColossalAI: pip install colossalai")
    config.addinivalue_line("markers", "largedist: ColossalAI's mark for tests on many GPUs")


@pytest.hookimpl(trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    item.user_properties += [("shardcheck.stand_in", name) for name in stand_ins.in_use()]
