"""Shares the tests out among xdist's workers, under `--dist loadfile`.

A worker keeps its forkservers and warm ranks from test to test, and they take many seconds to
start. So the folders whose tests use the same ones go to one worker as a whole, and other tests go
file by file. The slow parts are handed out first, which leaves short ones to even out the end.
"""

import pytest
from xdist.scheduler import LoadFileScheduling

ON_ONE_WORKER = (
    ("tests/checks/", "tests/engines/"),
    ("tests/emulated/", "tests/like_a_gpu/"),
    ("tests/ranks/",),
    ("tests/matrix/",),
)
SLOWEST_FIRST = (
    "tests/checks/",
    "tests/engines/",
    "tests/emulated/",
    "tests/like_a_gpu/",
    "tests/scripts/",
    "tests/cli/",
    "tests/test_",
    "tests/matrix/",
    "tests/ranks/",
    "tests/plugin/",
)


class ByWarmRanks(LoadFileScheduling):
    def _split_scope(self, nodeid):
        for folders in ON_ONE_WORKER:
            if nodeid.startswith(folders):
                return folders[0]
        return super()._split_scope(nodeid)


def pytest_xdist_make_scheduler(config, log):
    if config.getoption("dist") != "loadfile":
        return None
    # xdist would start with the files that have the most tests, and those are the quickest.
    config.option.loadscopereorder = False
    return ByWarmRanks(config, log)


def pytest_collection_modifyitems(items):
    items.sort(key=place_of)


def place_of(item: pytest.Item) -> int:
    for place, prefix in enumerate(SLOWEST_FIRST):
        if item.nodeid.startswith(prefix):
            return place
    return len(SLOWEST_FIRST)
