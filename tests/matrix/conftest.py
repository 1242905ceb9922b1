"""Each tier is chosen once, since that takes seconds."""

import functools

import pytest

from components_to_test.registry import non_distributed_component_funcs
from harness.engines.catalog import engine_class
from harness.matrix.tiers import choose_cases
from harness.workload.probing import traits_of


@pytest.fixture(scope="session")
def models():
    return {name: traits_of(name) for name in non_distributed_component_funcs.names()}


@pytest.fixture(scope="session")
def chosen_in(models):
    return functools.cache(lambda name, tier: choose_cases(engine_class(name), models, tier))


@pytest.fixture(scope="session")
def cases_in(chosen_in):
    return lambda name, tier: [case for case, _ in chosen_in(name, tier)]
