"""A model that cannot be imported must not take the collection down."""

import runpy
from unittest.mock import Mock

import pytest

from harness.case import Case
from harness.workload import probing
from suites import test_matrix as matrix


@pytest.mark.parametrize(
    ("error", "marks"),
    [(ImportError("a circular import"), []), (ModuleNotFoundError(name="transformers"), ["skip"])],
)
def test_a_model_that_fails_to_import_gets_one_test_and_the_others_theirs(
    monkeypatch, error, marks
):
    def gpt2():
        raise error

    real = probing.function_of
    monkeypatch.setattr(probing, "function_of", lambda n, *a: gpt2 if n == "gpt2" else real(n, *a))
    few = Mock(names=lambda: ["gpt2", "simple_net"])
    monkeypatch.setattr(matrix, "non_distributed_component_funcs", few)
    monkeypatch.setattr(probing, "_known", {})
    monkeypatch.setattr(matrix, "engine_names", lambda: ["ddp"])
    metafunc = Mock(config=Mock(stash={}, getoption=lambda _: "smoke"))

    matrix.pytest_generate_tests(metafunc)
    broken, *others = metafunc.parametrize.call_args.args[1]
    assert broken.values == (Case(model="gpt2", engine="ddp"),)
    assert [mark.name for mark in broken.marks] == marks
    assert {case.model for case in others} == {"simple_net"}


def test_ranks_still_preload_the_models_after_a_broken_one(monkeypatch):
    # transformers reports an import cycle as a RuntimeError.
    functions = [Mock(side_effect=RuntimeError("Failed to import")), Mock()]
    monkeypatch.setattr("components_to_test.registry.non_distributed_component_funcs", functions)
    runpy.run_module("harness.run.preloaded_models")
    functions[1].assert_called_once()
