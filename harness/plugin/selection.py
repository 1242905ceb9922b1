"""Deselects tests: those that these ranks cannot run, and those of other runners."""

from collections.abc import Callable

import pytest

from harness import ranks
from harness.case import Case, UsageError
from harness.plugin.marker import MarkerError, is_dist, parameters, read_marker

#: How many, by the words that follow "deselected" in the summary.
DESELECTED = pytest.StashKey[dict[str, int]]()


@pytest.hookimpl(trylast=True)  # after -k and -m, to count only what would have run
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    def deselect(reason: str, is_unfit: Callable[[pytest.Item], bool]) -> None:
        unfit = dict.fromkeys(filter(is_unfit, items))
        items[:] = [item for item in items if item not in unfit]
        if unfit:
            config.stash.setdefault(DESELECTED, {})[reason] = len(unfit)
            config.hook.pytest_deselected(items=list(unfit))

    if (limit := config.getoption("dist_max_world_size")) is not None:
        deselect(" by --dist-max-world-size", lambda item: any(n > limit for n in _sizes(item)))
    deselect(", as they need GPUs: --dist-backend=emulated runs them", _lacks_its_gpu)
    if shard := config.getoption("dist_shard"):
        index, count = shard
        # Dealt out by id, so that runners agree whatever order they run in.
        own = set(sorted(item.nodeid for item in items)[index - 1 :: count])
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in own])
        items[:] = [item for item in items if item.nodeid in own]


def _lacks_its_gpu(item: pytest.Item) -> bool:
    if not isinstance(case := parameters(item).get("case"), Case):
        return False
    from harness.engines.catalog import engine_class

    try:
        return engine_class(case.engine).needs_gpu(case) and ranks.resolve_backend() == "gloo"
    except (UsageError, ranks.BackendUnavailable):  # either fails the run, and says why
        return False


def _sizes(item: pytest.Item) -> list[int]:
    """From the marker, a ``case`` parameter or a ``world_size`` parameter, if any tells."""
    try:
        marked = read_marker(item).world_size
    except MarkerError:
        return []
    given = parameters(item) if is_dist(item) else {}
    case = given.get("case")
    size = marked or getattr(case, "world_size", None) or given.get("world_size")
    return [n for n in (size, getattr(case, "resume_world_size", None)) if isinstance(n, int)]
