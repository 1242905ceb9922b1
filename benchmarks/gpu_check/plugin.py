"""For pytest: keeps the cases that a GPU can tell most about, and each traceback as it comes."""

import contextlib
import functools
import re
from collections.abc import Hashable, Iterator
from pathlib import Path

import pytest
from _pytest.terminal import TerminalReporter

from harness.case import Case
from harness.plugin.cases import matrix_case
from harness.ranks import pools

# Options that move tensors between devices, call a compiled kernel, or use a side stream.
_GPU_OPTIONS = re.compile("offload|placement|margin|hybrid_adam|overlap|prefetch")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--tracebacks", type=Path, help="append each failure to this file")
    parser.addoption("--only-engine", help="of the matrix, keep this engine's riskiest cases")


def pytest_configure(config: pytest.Config) -> None:
    pools.MAX_WARM_GROUPS = 2  # since the other parts keep theirs on the same GPUs
    if not hasattr(config, "workerinput"):  # xdist's workers pass their reports on
        config.pluginmanager.register(_Progress(config.getoption("tracebacks")))


class _Progress:
    """pytest prints its tracebacks at the end, which a run that is killed never reaches."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._unfinished: set[str] = set()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._unfinished = {item.nodeid for item in session.items}

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._unfinished.discard(nodeid)

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        if self._unfinished:
            terminalreporter.line(f"not reached: {len(self._unfinished)}")

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.failed:
            parts = [f"===== {report.nodeid}", report.longreprtext]
            parts += [f"----- {title}\n{text}" for title, text in report.sections]
            with self._file.open("a", encoding="utf-8") as file:
                print(*parts, "", sep="\n", file=file)

    pytest_collectreport = pytest_runtest_logreport


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Choosing the cases of all engines would be most of a part's start."""
    if engine := metafunc.config.getoption("only_engine"):
        metafunc.module.engine_names = lambda: [engine]


@pytest.hookimpl(wrapper=True)  # after the tests that cannot run here have been deselected
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Iterator[None]:
    """First a case of each mode, then of each option that needs a GPU, then the smoke tier."""
    yield
    if not config.getoption("only_engine"):
        return
    cases = {item: case for item in items if (case := matrix_case(item))}
    risks: dict[pytest.Item, int] = {}
    seen: set[Hashable] = set()
    for item in sorted(cases, key=lambda item: _cost(cases[item])):
        if news := {fact for fact in _facts(cases[item]) if fact not in seen}:
            risks[item] = min(risk for risk, *_ in news)
            seen |= news
    kept = [item for item, case in cases.items() if item in risks or _is_smoke(case)]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    # Within a class they keep their order, in which they share warm ranks.
    items[:] = sorted(kept, key=lambda item: risks.get(item, 2))


def _cost(case: Case) -> tuple[bool, int, int]:
    return case.world_size != 2, case.most_ranks, len(case.options) + case.accumulate


def _facts(case: Case) -> Iterator[tuple[int, str, str, Hashable]]:
    from harness.engines.catalog import engine_class

    mode_axes = engine_class(case.engine).mode_axes
    yield 0, case.engine, "mode", tuple(case.options.get(axis) for axis in mode_axes)
    for name in filter(_GPU_OPTIONS.search, case.options):
        yield 1, case.engine, name, case.check == "checkpoint"


def _is_smoke(case: Case) -> bool:
    return case.id in _smoke_ids(case.engine)


@functools.cache
def _smoke_ids(engine: str) -> set[str]:
    from components_to_test.registry import non_distributed_component_funcs as registry
    from harness.engines.catalog import engine_class
    from harness.matrix.tiers import cases_of
    from harness.workload.probing import ModelFails, traits_of

    models = {}
    for name in registry.names():
        with contextlib.suppress(ModelFails):  # the matrix says what it lacks
            models[name] = traits_of(name)
    return {case.id for case in cases_of(engine_class(engine), models, "smoke")}
