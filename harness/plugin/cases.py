"""The `run_case` fixture, and the flags that bring in a user's models and waivers."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from harness.plugin.marker import parameters

if TYPE_CHECKING:
    from harness.case import Case
    from harness.matrix.ledger import Bug

_LEDGER: pytest.StashKey[list[Bug]] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("shardcheck")
    for flag, purpose in (
        ("--dist-models", "a Python file that registers models, to add to the matrix"),
        ("--dist-ledger", "a TOML file of known bugs, to add to the ledger"),
    ):
        group.addoption(flag, action="append", default=[], type=Path, metavar="FILE", help=purpose)


def pytest_configure(config: pytest.Config) -> None:
    """Reads the user's files at once, so that a mistake in one stops the run before it starts."""
    if not config.getoption("dist_models") and not config.getoption("dist_ledger"):
        return
    from harness.case import UsageError
    from harness.workload.user_files import register_models

    try:
        for path in config.getoption("dist_models"):
            register_models(config.invocation_params.dir / path.expanduser())
        _try_users_models()
        _ledger(config)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None


def _try_users_models() -> None:
    from components_to_test.registry import non_distributed_component_funcs as registry
    from harness.case import UsageError
    from harness.judge.verdict import CannotJudge
    from harness.workload.finding import is_built_in
    from harness.workload.probing import traits_of
    from harness.workload.size import TooLarge

    for name in itertools.filterfalse(is_built_in, registry.names()):
        try:
            traits_of(name)
        except (CannotJudge, TooLarge, UsageError) as error:
            if not getattr(error, "missing", None):  # then the matrix skips it, and says why
                raise UsageError(f"the model {name} does not train alone: {error}") from error


def pytest_collection_finish(session: pytest.Session) -> None:
    """Imports all the run's engines side by side, where one after another would idle the cores."""
    users = [item for item in session.items if "run_case" in getattr(item, "fixturenames", ())]
    if users and not session.config.getoption("collectonly"):
        from harness.case import Case
        from harness.checks.runner import start_imports

        if hasattr(session.config, "workerinput"):  # which sees every test, and will run only some
            users = []
        cases = (parameters(item).get("case") for item in users)
        start_imports(case for case in cases if isinstance(case, Case))


def _ledger(config: pytest.Config) -> list[Bug]:
    from harness.matrix.ledger_file import built_in_files, read_ledgers

    if _LEDGER not in config.stash:
        folder = config.invocation_params.dir
        added = [folder / path.expanduser() for path in config.getoption("dist_ledger")]
        config.stash[_LEDGER] = read_ledgers([*built_in_files(), *added])
    return config.stash[_LEDGER]


@pytest.fixture
def run_case(request: pytest.FixtureRequest) -> Callable[[Case], None]:
    """Runs a case, and ends the test as its verdict and the ledger say."""
    from harness.plugin.outcomes import CaseTest

    return CaseTest(request.node, _ledger(request.config)).run
