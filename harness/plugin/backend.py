"""Stops a run whose backend this machine cannot give, and emulates GPUs in pytest's own process."""

import os
import re
from collections.abc import Generator

import pytest

from harness import emulated, ranks
from pytest_shardcheck.marker import is_dist

_NO_KERNEL = re.compile(rf"\S+ {emulated.NO_KERNEL}.*")


def pytest_configure(config: pytest.Config) -> None:
    emulate_if_asked(config, config.getoption("dist_backend"))
    if config.getoption("dist_backend") == "nccl" or config.getoption("markexpr") == "dist":
        _require_backend(config)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    if any(map(is_dist, session.items)):
        _require_backend(session.config)


def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> None:
    """Skips a test that needs a kernel which only a GPU has. A TestCase's error shows only here."""
    if call.when == "teardown" or not (call.excinfo and call.excinfo.errisinstance(Exception)):
        return
    if lacking := _NO_KERNEL.search(call.excinfo.exconly()):
        try:
            raise pytest.skip.Exception(lacking[0], _use_item_location=True)
        except pytest.skip.Exception:
            call.excinfo = pytest.ExceptionInfo.from_current()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Skips a file that loads such a kernel as it is imported, whose error would stop the run."""
    report = yield
    errors = [line for line in report.longreprtext.splitlines() if line.startswith("E ")]
    if report.failed and errors and (lacking := _NO_KERNEL.search(errors[-1])):
        report.outcome = "skipped"
        report.longrepr = (str(collector.path), 1, f"Skipped: {lacking[0]}")
    return report


def emulate_if_asked(config: pytest.Config, backend: str | None) -> None:
    """Tests count the GPUs as they are collected, and may start processes by themselves."""
    if backend != "emulated":
        return
    with ranks.settings.overridden(backend=backend):
        _require_backend(config)
    environment = pytest.MonkeyPatch()
    config.add_cleanup(environment.undo)
    for name, value in emulated.variables().items() - os.environ.items():
        environment.setenv(name, value)
    emulated.switch_on()


def _require_backend(config: pytest.Config) -> None:
    try:
        ranks.resolve_backend()
    except ranks.BackendUnavailable as error:
        raise pytest.UsageError(f"--dist-backend={ranks.settings.backend}: {error}") from None
