"""Deselects tests: those that need too many ranks, or that the nodes cannot share out, and those
of other runners."""

from collections.abc import Callable

import pytest

from harness.plugin.marker import MarkerError, is_dist, parameters, read_marker
from harness.ranks.nodes import nodes

TOO_LARGE = pytest.StashKey[int]()
UNEVEN = pytest.StashKey[int]()


@pytest.hookimpl(trylast=True)  # after -k and -m, to count only what would have run
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    def deselect(count: pytest.StashKey[int], is_unfit: Callable[[int], bool]) -> None:
        unfit = {item: None for item in items if any(map(is_unfit, _world_sizes(item)))}
        items[:] = [item for item in items if item not in unfit]
        config.stash[count] = len(unfit)
        if unfit:
            config.hook.pytest_deselected(items=list(unfit))

    if (limit := config.getoption("dist_max_world_size")) is not None:
        deselect(TOO_LARGE, lambda size: size > limit)
    if nodes.count > 1:
        deselect(UNEVEN, lambda size: size % nodes.count != 0)
    if shard := config.getoption("dist_shard"):
        index, count = shard
        # Dealt out by id, so that runners agree whatever order they run in.
        own = set(sorted(item.nodeid for item in items)[index - 1 :: count])
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in own])
        items[:] = [item for item in items if item.nodeid in own]


def _world_sizes(item: pytest.Item) -> list[int]:
    """From the marker, a ``case`` parameter or a ``world_size`` parameter, if any tells."""
    try:
        marked = read_marker(item).world_size
    except MarkerError:
        return []
    given = parameters(item) if is_dist(item) else {}
    case = given.get("case")
    size = marked or getattr(case, "world_size", None) or given.get("world_size")
    return [n for n in (size, getattr(case, "resume_world_size", None)) if isinstance(n, int)]
