"""Runs dist tests: a marked body on the ranks, any other here under its marker's settings."""

import atexit
import gc
import sys
from collections.abc import Generator

import pytest

from harness import ranks
from harness.plugin.body import Body
from pytest_shardcheck.marker import MARKER, DistMarker, MarkerError, is_dist, read_marker


@pytest.hookimpl(wrapper=True, trylast=True)  # inside the wrappers that capture output and logs
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    if is_dist(item):
        try:
            item.stash[MARKER] = _runnable_marker(item)
        except MarkerError as error:
            raise pytest.fail.Exception(f"dist marker: {error}", pytrace=False) from None
    yield from _under_marker(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    try:
        yield from _under_marker(item)
    except Exception as error:
        if is_dist(item):
            _raise_as_xfail_expects(item, error)
        raise


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    __tracebackhide__ = True
    marker = pyfuncitem.stash.get(MARKER, None)
    if marker is None or marker.world_size is None:
        return None
    body = _body_of(pyfuncitem)
    body.may_destroy_group = marker.fresh
    try:
        _run(body, marker.world_size, marker)
    except pytest.skip.Exception as skip:
        raise _skip(skip.msg or "") from None
    except ranks.CannotPickle:
        _name_unpicklable_part(body)
        raise
    return True


def pytest_sessionfinish() -> None:
    if "harness.ranks.calls" in sys.modules:
        ranks.shut_down()
    # Otherwise Python spends most of a second on torch's objects as it exits.
    atexit.register(gc.freeze)


def _run(body: Body, size: int, marker: DistMarker) -> None:
    ranks.run_on_ranks(body, world_size=size, pool=marker.pool, preload=marker.preload)


def _runnable_marker(item: pytest.Item) -> DistMarker:
    marker = read_marker(item)
    unittest = sys.modules.get("unittest")
    runs_itself = not isinstance(item, pytest.Function) or (
        unittest and item.cls and issubclass(item.cls, unittest.TestCase)
    )
    if marker.world_size and runs_itself:
        raise MarkerError("world_size needs a plain pytest test; from a TestCase, call spawn")
    return marker


def _under_marker(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    marker = item.stash.get(MARKER, DistMarker())
    own = {"timeout": marker.timeout, "fresh": marker.fresh}
    with ranks.settings.overridden(**{name: value for name, value in own.items() if value}):
        yield


def _body_of(item: pytest.Function) -> Body:
    names = item._fixtureinfo.argnames
    arguments = {name: item.funcargs[name] for name in names if name != "dist_env"}
    if item.instance is None:
        return Body(item.obj, None, arguments, "dist_env" in names)
    return Body(item.instance, item.originalname, arguments, "dist_env" in names)


def _skip(reason: str) -> BaseException:
    return pytest.skip.Exception(reason, _use_item_location=True)


def _name_unpicklable_part(body: Body) -> None:
    from harness.ranks.pickling import require_picklable

    try:
        require_picklable(body.parts())
    except ranks.CannotPickle as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None


def _raise_as_xfail_expects(item: pytest.Item, error: Exception) -> None:
    """Let ``xfail(raises=...)`` name the exception on the ranks, as it would in any other test."""
    __tracebackhide__ = True
    from harness.ranks.diagnosis import rank_faults

    faults = rank_faults(error)
    for marker in item.iter_markers("xfail"):
        raises = marker.kwargs.get("raises")
        for expected in raises if isinstance(raises, tuple) else (raises,):
            is_class = isinstance(expected, type) and issubclass(expected, BaseException)
            if is_class and faults and all(fault.is_instance_of(expected) for fault in faults):
                # Without __init__, whose arguments are unknown.
                raise expected.__new__(expected, str(error)) from error
