"""The ``dist`` marker: what it accepts, and one test for each of its world sizes."""

from dataclasses import dataclass, fields
from typing import Any

import pytest


class MarkerError(ValueError):
    pass


@dataclass(frozen=True)
class DistMarker:
    """All the ``dist`` markers of one test, merged. Without a world size it only selects."""

    world_size: int | None = None
    timeout: float | None = None
    fresh: bool = False
    pool: str = "default"
    preload: tuple[str, ...] = ()


MARKER = pytest.StashKey[DistMarker]()
#: The world sizes of a test that was written for another launcher, as far as it tells them.
ADOPTED_SIZES = pytest.StashKey[list[int]]()


def is_dist(item: pytest.Item) -> bool:
    return item.get_closest_marker("dist") is not None


def parameters(item: pytest.Item) -> dict[str, Any]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def read_marker(item: pytest.Item) -> DistMarker:
    keywords = _merged_keywords(item)
    if isinstance(keywords.get("world_size"), list | tuple):
        if "dist_env" not in parameters(item):
            raise MarkerError("a list of world sizes goes on a function, a class or a module")
        keywords["world_size"] = parameters(item)["dist_env"]
    if "world_size" not in keywords and keywords.keys() & {"pool", "preload"}:
        raise MarkerError("pool and preload choose the ranks for the body, so give a world_size")
    preload = keywords.get("preload", ())
    keywords["preload"] = (preload,) if isinstance(preload, str) else tuple(preload)
    return DistMarker(**keywords)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "dist(*, world_size=None, timeout=None, fresh=False, pool='default', preload=()):"
        " a distributed test. With a world_size, or a list of them, its body runs on every rank.",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    try:
        sizes = _merged_keywords(metafunc.definition).get("world_size")
    except MarkerError:
        return  # reported when the test is set up, so that the file's other tests still run
    if isinstance(sizes, list | tuple):
        if "dist_env" not in metafunc.fixturenames:
            metafunc.fixturenames.append("dist_env")
        metafunc.parametrize("dist_env", sizes, indirect=True, ids=[f"{n}ranks" for n in sizes])


def _merged_keywords(item: pytest.Item) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for marker in item.iter_markers("dist"):  # the closest comes first, and wins
        if marker.args:
            raise MarkerError("it takes keywords only, as in dist(world_size=2)")
        keywords = {**marker.kwargs, **keywords}
    valid = [field.name for field in fields(DistMarker)]
    if unknown := [name for name in keywords if name not in valid]:
        raise MarkerError(f"unknown keyword {unknown[0]!r}; choose from {', '.join(valid)}")
    keywords = {name: value for name, value in keywords.items() if value is not None}
    for name, value in keywords.items():
        accepts, expectation = _RULES[name]
        if not accepts(value):
            raise MarkerError(f"{name} must be {expectation}, not {value!r}")
    return keywords


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _are_world_sizes(value: Any) -> bool:
    sizes = _listed(value)
    return bool(sizes) and all(type(size) is int and size > 0 for size in sizes)


_RULES = {
    "world_size": (_are_world_sizes, "a positive integer or a list of them"),
    "timeout": (lambda value: type(value) in (int, float) and value > 0, "a positive number"),
    "fresh": (lambda value: isinstance(value, bool), "True or False"),
    "pool": (lambda value: isinstance(value, str), "a string"),
    "preload": (lambda value: all(isinstance(m, str) for m in _listed(value)), "module names"),
}
