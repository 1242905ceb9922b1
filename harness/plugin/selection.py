"""Deselects tests: those that these ranks cannot run, and those of other runners."""

from collections.abc import Callable

import pytest

from harness import ranks
from harness.case import Case, UsageError
from harness.plugin.cases import matrix_case
from pytest_shardcheck.marker import ADOPTED_SIZES, MarkerError, is_dist, parameters, read_marker
from pytest_shardcheck.tally import DESELECTED


def deselect_unfit(config: pytest.Config, items: list[pytest.Item]) -> None:
    def deselect(reason: str, is_unfit: Callable[[pytest.Item], bool]) -> None:
        unfit = dict.fromkeys(filter(is_unfit, items))
        items[:] = [item for item in items if item not in unfit]
        if unfit:
            config.stash.setdefault(DESELECTED, {})[reason] = len(unfit)
            config.hook.pytest_deselected(items=list(unfit))

    if config.getoption("dist_models_only"):
        deselect(" by --dist-models-only", lambda item: not _trains_a_users_model(item))
    if (limit := config.getoption("dist_max_world_size")) is not None:
        deselect(" by --dist-max-world-size", lambda item: any(n > limit for n in _sizes(item)))
    deselect(", as they need GPUs: --dist-backend=emulated runs them", _lacks_its_gpu)
    if shard := config.getoption("dist_shard"):
        index, count = shard
        # Dealt out by id, so that runners agree whatever order they run in.
        own = set(sorted(item.nodeid for item in items)[index - 1 :: count])
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in own])
        items[:] = [item for item in items if item.nodeid in own]


def _trains_a_users_model(item: pytest.Item) -> bool:
    from harness.workload.finding import is_built_in

    case = matrix_case(item)
    return case is not None and not is_built_in(case.model)


def _lacks_its_gpu(item: pytest.Item) -> bool:
    if not isinstance(case := parameters(item).get("case"), Case):
        return False
    from harness.engines.catalog import declarations_of

    try:
        return declarations_of(case.engine).needs_gpu(case) and ranks.resolve_backend() == "gloo"
    except (UsageError, ranks.BackendUnavailable):  # either fails the run, and says why
        return False


def _sizes(item: pytest.Item) -> list[int]:
    """From its class, the marker, a ``case`` parameter or a ``world_size`` parameter."""
    if ADOPTED_SIZES in item.stash:
        return item.stash[ADOPTED_SIZES]
    try:
        marked = read_marker(item).world_size
    except MarkerError:
        return []
    given = parameters(item) if is_dist(item) else {}
    case = given.get("case")
    size = marked or getattr(case, "world_size", None) or given.get("world_size")
    return [n for n in (size, getattr(case, "resume_world_size", None)) if isinstance(n, int)]
