"""What a pytest command line asks for."""

import itertools
import re

import pytest
from _pytest.mark.expression import Expression

#: Set by a command whose whole purpose is dist tests, whatever its -m says.
ONLY_DIST = pytest.StashKey[bool]()
_LISTINGS = ("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test")
_MOST_MARKERS = 12


def runs_tests(config: pytest.Config) -> bool:
    return not any(config.getoption(name, False) for name in (*_LISTINGS, "cacheshow"))


def asks_for_dist(config: pytest.Config) -> bool | None:
    """Whether the dist marker can get a test selected by -m. None if -m does not name it."""
    if config.stash.get(ONLY_DIST, False):
        return True
    text = config.getoption("markexpr")
    names = set(re.findall(r"\w+", text)) - {"and", "or", "not"}
    if "dist" not in names:
        return None
    try:
        expression = Expression.compile(text)
    except Exception:  # whose type differs between pytest's releases; pytest reports it
        return None

    def selects(*markers: str) -> bool:
        return expression.evaluate(lambda name, /, **_: name in markers)

    others = sorted(names - {"dist"})[:_MOST_MARKERS]
    return any(
        selects("dist", *markers) and not selects(*markers)
        for count in range(len(others) + 1)
        for markers in itertools.combinations(others, count)
    )
