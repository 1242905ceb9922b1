"""Every engine beside DDP, over the covering array of the tier that --dist-tier names."""

from collections.abc import Callable

import pytest

from components_to_test.registry import non_distributed_component_funcs
from harness.case import Case, UsageError
from harness.engines.catalog import engine_names, matrix_engine
from harness.matrix.tiers import cases_of
from harness.plugin.cases import TIER_IDS
from harness.workload.probing import ModelFails, traits_of


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    models = {}
    tests = []
    for name in non_distributed_component_funcs.names():
        try:
            models[name] = traits_of(name)
        except ModelFails:
            # It gets one test, which gives the cause. The other models share its pairs.
            tests.append(Case(model=name, engine="ddp"))
    for name in engine_names():
        try:
            cases = cases_of(matrix_engine(name), models, metafunc.config.getoption("dist_tier"))
        except UsageError:
            cases = []
        # A broken adapter, or one that refuses everything, gets one test that fails with the cause.
        tests += cases or [Case(model="simple_net", engine=name)]
    metafunc.config.stash[TIER_IDS] = [case.id for case in tests]
    metafunc.parametrize("case", tests, ids=lambda case: case.id)


@pytest.mark.dist
def test_engine(case: Case, run_case: Callable[[Case], None]) -> None:
    matrix_engine(case.engine)
    run_case(case)
