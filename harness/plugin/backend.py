"""Stops a run whose backend this machine cannot give, and emulates GPUs in pytest's own process."""

import os
import re
from collections.abc import Generator

import pytest

from harness import emulated, ranks
from pytest_shardcheck.marker import is_dist

_NO_KERNEL = re.compile(rf"\S+ {emulated.NO_KERNEL}.*")
_LATER_ERROR = "During handling of the above exception, another exception occurred:"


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
    if refusal := _refusal_that_ended_it(call.excinfo):
        try:
            raise pytest.skip.Exception(refusal, _use_item_location=True)
        except pytest.skip.Exception:
            call.excinfo = pytest.ExceptionInfo.from_current()


def _refusal_that_ended_it(error: pytest.ExceptionInfo[BaseException]) -> str | None:
    """None if anything else failed: another rank, the code that caught it, or an assertion.

    It goes by the text, since launchers and torch.compile wrap errors in types of their own.
    """
    text = error.exconly()
    if emulated.NO_KERNEL not in text or error.errisinstance(AssertionError):
        return None
    from harness.ranks.diagnosis import rank_faults

    faults = rank_faults(error.value)
    if any(fault.is_instance_of(AssertionError) for fault in faults):
        return None
    traces = [fault.text for fault in faults] or [text]
    refusals = [_NO_KERNEL.search(trace.rpartition(_LATER_ERROR)[2]) for trace in traces]
    return refusals[0][0] if refusals[0] and all(refusals) else None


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
