"""The fixtures, which pytest must know of before it collects a test."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

import pytest

from pytest_shardcheck.loading import require
from pytest_shardcheck.marker import MARKER, DistMarker

if TYPE_CHECKING:
    from harness.case import Case
    from harness.plugin.outcomes import CaseTest


class _OnlyOnRanks:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"dist_env.{name} exists only in the test's body: fixtures run once, in the parent"
        )

    def __repr__(self) -> str:
        return "<dist_env>"


@pytest.fixture
def dist_env(request: pytest.FixtureRequest) -> object:
    """This rank's ``rank``, ``world_size``, ``device`` and ``backend``."""
    if request.node.stash.get(MARKER, DistMarker()).world_size is None:
        pytest.fail("dist_env needs @pytest.mark.dist(world_size=...)", pytrace=False)
    return _OnlyOnRanks()


@pytest.fixture
def run_case(request: pytest.FixtureRequest) -> Callable[[Case], None]:
    """Runs a case, and ends the test as its verdict and the ledger say."""
    return _case_test(request).run


@pytest.fixture
def compare_case(request: pytest.FixtureRequest) -> Callable[[Case, str, str], None]:
    """As `run_case`, for a case that a command and its baseline carry out."""
    return _case_test(request).compare


def _case_test(request: pytest.FixtureRequest) -> CaseTest:
    require(request.config)
    from harness.plugin.cases import ledger_of
    from harness.plugin.outcomes import CaseTest

    return CaseTest(request.node, ledger_of(request.config))
