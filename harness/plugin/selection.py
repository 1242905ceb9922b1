"""``--dist-max-world-size``: deselects the tests that need more ranks."""

import pytest

from harness.plugin.marker import MarkerError, is_dist, parameters, read_marker

TOO_LARGE = pytest.StashKey[int]()


@pytest.hookimpl(trylast=True)  # after -k and -m, to count only what would have run
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    limit = config.getoption("dist_max_world_size")
    if limit is None:
        return
    kept: list[pytest.Item] = []
    too_large: list[pytest.Item] = []
    for item in items:
        (too_large if is_dist(item) and _world_size(item) > limit else kept).append(item)
    items[:] = kept
    config.stash[TOO_LARGE] = len(too_large)
    if too_large:
        config.hook.pytest_deselected(items=too_large)


def _world_size(item: pytest.Item) -> int:
    """From the marker, a ``case`` parameter or a ``world_size`` parameter; 0 if none tells."""
    try:
        marked = read_marker(item).world_size
    except MarkerError:
        return 0
    given = parameters(item)
    case = given.get("case")
    of_case = getattr(case, "most_ranks", getattr(case, "world_size", None))
    size = marked or of_case or given.get("world_size")
    return size if isinstance(size, int) else 0
