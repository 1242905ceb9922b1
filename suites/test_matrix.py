"""Every engine beside DDP, over the covering array of the tier that --dist-tier names."""

from collections.abc import Callable

import pytest

from components_to_test.registry import non_distributed_component_funcs
from harness.case import Case, UsageError
from harness.engines.catalog import engine_names, matrix_engine
from harness.matrix.reasons import Reason
from harness.matrix.tiers import choose_cases
from harness.plugin.cases import REASONS, TIER_IDS
from harness.workload.probing import ModelFails, traits_of


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    tier = metafunc.config.getoption("dist_tier")
    models = {}
    tests = []
    reasons: dict[str, Reason] = {}
    for name in non_distributed_component_funcs.names():
        try:
            models[name] = traits_of(name)
        except ModelFails:
            # It gets one test, which gives the cause. The other models share its pairs.
            tests.append(Case(model=name, engine="ddp"))
    for name in engine_names():
        try:
            chosen = choose_cases(matrix_engine(name), models, tier)
        except UsageError:
            chosen = []
        reasons |= {case.id: reason for case, reason in chosen}
        # A broken adapter, or one that refuses everything, gets one test that fails with the cause.
        tests += [case for case, _ in chosen] or [Case(model="simple_net", engine=name)]
    metafunc.config.stash[TIER_IDS] = [case.id for case in tests]
    metafunc.config.stash[REASONS] = reasons
    metafunc.parametrize("case", tests, ids=lambda case: case.id)


@pytest.mark.dist
def test_engine(case: Case, run_case: Callable[[Case], None]) -> None:
    matrix_engine(case.engine)
    run_case(case)
