"""Reads a user's models and waivers, starts the cases' imports, and says why a case is there."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING

import pytest

from pytest_shardcheck.marker import parameters

if TYPE_CHECKING:
    from harness.case import Case
    from harness.ledger.bugs import Bug
    from harness.matrix.reasons import Reason

# The ids of the tier's cases, which the matrix's suite leaves here.
TIER_IDS: pytest.StashKey[list[str]] = pytest.StashKey()
# Why the tier holds each of its cases, by id.
REASONS: pytest.StashKey[dict[str, Reason]] = pytest.StashKey()
_LEDGER: pytest.StashKey[list[Bug]] = pytest.StashKey()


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
        ledger_of(config)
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


def matrix_case(item: pytest.Item) -> Case | None:
    from harness.case import Case

    case = parameters(item).get("case")
    runs_it = "run_case" in getattr(item, "fixturenames", ())
    return case if runs_it and isinstance(case, Case) else None


def _reason_for(item: pytest.Item) -> Reason | None:
    reasons = item.config.stash.get(REASONS, {})
    if reasons and (case := matrix_case(item)):
        return reasons.get(case.id)
    return None


def pytest_report_collectionfinish(
    config: pytest.Config, items: Sequence[pytest.Item]
) -> list[str]:
    """With `--collect-only -v`, lists each selected case of the matrix with its reason."""
    lines = []
    if config.getoption("collectonly") and config.getoption("verbose") > 0:
        for item in items:
            if reason := _reason_for(item):
                lines += [item.name, f"    {reason}"]
    return lines


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and (reason := _reason_for(item)):
        report.sections.append(("why the matrix has this case", str(reason)))
    return report


def pytest_collection_finish(session: pytest.Session) -> None:
    """Imports all the run's engines side by side, where one after another would idle the cores."""
    cases = list(filter(None, map(matrix_case, session.items)))
    if cases and not session.config.getoption("collectonly"):
        from harness.run.runner import start_imports

        # An xdist worker sees every test, and will run only some.
        start_imports([] if hasattr(session.config, "workerinput") else cases)
        # Or judging would have the collector walk through all of torch, many times a second.
        gc.freeze()


def ledger_of(config: pytest.Config) -> list[Bug]:
    from harness.ledger.files import built_in_files, read_ledgers

    if _LEDGER not in config.stash:
        folder = config.invocation_params.dir
        added = [folder / path.expanduser() for path in config.getoption("dist_ledger")]
        config.stash[_LEDGER] = read_ledgers([*built_in_files(), *added])
    return config.stash[_LEDGER]
