"""The pytest session that each rank of `--dist-torchrun` holds, and steps one test at a time.

It is a real session, with the command line of the run. So it loads the conftests, collects the
tests and keeps each fixture for as long as its scope says, as it would under torchrun. Only the
choice of the next test and the reporting belong to the pytest that started the ranks.
"""

import contextlib
import io
import os
import resource
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType

import psutil
import pytest
from _pytest.config import _prepareconfig

from harness.ranks import RankMisbehaved
from harness.ranks.ports import LOOPBACK

__tracebackhide__ = True

_MOST_THREADS = 1000
# Without these, the session takes shardcheck's flags and does nothing with them.
_OUR_PLUGINS = (
    "harness.plugin",
    "pytest_shardcheck.loading",
    "pytest_shardcheck.progress",
    "pytest_shardcheck.summary",
)
#: What would report, debug or leave out tests a second time.
_OVERRULED_OPTIONS = {
    "xmlpath": None,
    "htmlpath": None,
    "report_log": None,
    "log_file": None,
    "usepdb": False,
    "trace": False,
    "lf": False,
    "stepwise": False,
    "stepwise_skip": False,
    "stepwise_reset": False,
}


def torchrun_variables(rank: int, world_size: int, port: int) -> dict[str, str]:
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(world_size)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
    }


@dataclass(frozen=True)
class Step:
    world_size: int
    command_line: tuple[str, ...]
    test: str
    #: Its fixtures stay set up. With None, the session ends after this test.
    next_test: str | None
    #: The test files that are through. New ranks, as after a failure, need not collect them.
    finished_files: frozenset[Path]


@dataclass(frozen=True)
class Outcome:
    """Of a test that did not fail on this rank."""

    skip_reason: str | None
    #: Suites leave process groups behind, each with its threads and sockets.
    is_worn_out: bool


class _LeaveTheTest(BaseException):
    """Unwinds pytest's hooks, whose frames would clutter the test's own error."""


class _Session:
    """It is also a plugin of the session that it holds."""

    def __init__(self, rank: int, port: int, step: Step) -> None:
        from torch.distributed import TCPStore

        os.environ.update(torchrun_variables(rank, step.world_size, port))
        # torchrun's agent holds a store that outlives every process group. Here rank 0 does.
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        self._store = TCPStore(LOOPBACK, port, is_master=rank == 0, wait_for_workers=False)
        self._finished_files = step.finished_files
        self._error: BaseException | None = None
        self._raised: BaseException | None = None  # in the latest phase, maybe as expected
        self._skip_reason: str | None = None
        self._collection_errors: list[str] = []

        blocked = [word for name in _OUR_PLUGINS for word in ("-p", f"no:{name}")]
        config = _prepareconfig([*blocked, *step.command_line], plugins=[self])
        vars(config.option).update(_OVERRULED_OPTIONS)
        self._session = pytest.Session.from_config(config)
        config._do_configure()
        for writes_the_cache in ("lfplugin", "nfplugin"):
            if config.pluginmanager.has_plugin(writes_the_cache):
                config.pluginmanager.unregister(name=writes_the_cache)
        if config.pluginmanager.has_plugin("terminalreporter"):
            config.get_terminal_writer()._file = io.StringIO()
        config.hook.pytest_sessionstart(session=self._session)
        config.hook.pytest_collection(session=self._session)
        self._items = {item.nodeid: item for item in self._session.items}

    def run(self, step: Step) -> str | None:
        """Returns the reason if the test is skipped."""
        if step.test not in self._items:
            raise RankMisbehaved("\n".join(["did not collect this test", *self._collection_errors]))
        item, config = self._items[step.test], self._session.config
        self._skip_reason = None
        # The last test may have left its fixtures to one that was never sent here.
        self._session._setupstate.teardown_exact(item)
        next_item = self._items.get(step.next_test or "")
        with contextlib.suppress(_LeaveTheTest):
            config.hook.pytest_runtest_protocol(item=item, nextitem=next_item)
        if self._error:
            raise self._error.with_traceback(_from_the_test_on(self._error.__traceback__))
        if step.next_test is None:
            config.hook.pytest_sessionfinish(session=self._session, exitstatus=pytest.ExitCode.OK)
            config._ensure_unconfigure()
        return self._skip_reason

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config
    ) -> Generator[None, None, None]:
        """A rank's output and coverage already go to the pytest that started it."""
        vars(early_config.known_args_namespace).update(capture="no", cov_source=None)
        yield

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return collection_path in self._finished_files or None

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """As in the pytest that started the ranks, so that -m selects the same tests."""
        item.add_marker("dist")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._collection_errors.append(report.longreprtext)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._raised = call.excinfo.value if call.excinfo else None
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """A failure ends the rank at once. Its teardown might wait for peers that wait for it."""
        if self._error:  # a subtest's, which the test around it has now reported too
            raise _LeaveTheTest
        if hasattr(report, "context") and not report.failed:  # a subtest, and its test goes on
            return
        if report.skipped and hasattr(report, "wasxfail"):
            self._error = pytest.xfail.Exception(report.wasxfail.removeprefix("reason: "))
        elif report.failed and self._raised and _from_the_test_on(self._raised.__traceback__):
            self._error = self._raised
        elif report.failed:  # by pytest's own account, as for a fixture that it cannot find
            self._error = pytest.fail.Exception(report.longreprtext)
        elif report.skipped and isinstance(report.longrepr, tuple):
            self._skip_reason = report.longrepr[2].removeprefix("Skipped: ")
        if self._error:
            raise _LeaveTheTest


def _from_the_test_on(frames: TracebackType | None) -> TracebackType | None:
    """None if all of the frames are pytest's."""
    frame = frames
    while frame and frame.tb_frame.f_globals.get("__name__", "").startswith(("_pytest", "pluggy")):
        frame = frame.tb_next
    return frame


_session: _Session | None = None


def run_step(rank: int, port: int, step: Step) -> Outcome:
    """Runs on a rank, and raises if the test fails there."""
    global _session
    if _session is None:
        _session = _Session(rank, port, step)
    skip_reason = _session.run(step)
    process = psutil.Process()
    most_descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    is_worn_out = process.num_threads() > _MOST_THREADS or process.num_fds() > most_descriptors / 2
    return Outcome(skip_reason, is_worn_out)
