"""Every engine beside DDP, over the covering array of the tier that --dist-tier names."""

from collections.abc import Callable
from typing import Any

import pytest

from components_to_test.registry import non_distributed_component_funcs
from harness.case import Case, UsageError
from harness.engines.catalog import engine_names, matrix_engine
from harness.matrix.tiers import cases_of
from harness.workload.probing import ModelFails, traits_of


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    models = {}
    tests: list[Any] = []
    for name in non_distributed_component_funcs.names():
        try:
            models[name] = traits_of(name)
        except ModelFails as error:
            if not error.missing:
                raise
            reason = f"the model {name} needs {error.missing}: pip install {error.missing}"
            skipped = Case(model=name, engine="ddp")
            tests.append(pytest.param(skipped, marks=pytest.mark.skip(reason)))
    for name in engine_names():
        try:
            cases = cases_of(matrix_engine(name), models, metafunc.config.getoption("dist_tier"))
        except UsageError:
            cases = []
        # A broken adapter, or one that refuses everything, gets one test that fails with the cause.
        tests += cases or [Case(model="simple_net", engine=name)]
    metafunc.parametrize("case", tests, ids=lambda case: case.id)


@pytest.mark.dist
def test_engine(case: Case, run_case: Callable[[Case], None]) -> None:
    matrix_engine(case.engine)
    run_case(case)
