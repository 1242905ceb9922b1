"""A model that cannot be imported must not take the collection down."""

import importlib
import sys
from unittest.mock import Mock

import pytest

from harness.plugin.outcomes import CaseTest
from harness.workload import probing
from suites import test_matrix as matrix


def collected(monkeypatch, error, only_reconfigured):
    """The smoke tier of DDP over two models, of which GPT-2 raises the error."""

    def broken():
        raise error

    def function_of(name, full_size, config):
        fails = name == "gpt2" and (config or not only_reconfigured)
        return broken if fails else real(name, full_size, config)

    real = probing.function_of
    monkeypatch.setattr(probing, "function_of", function_of)
    few = Mock(names=lambda: ["gpt2", "simple_net"])
    monkeypatch.setattr(matrix, "non_distributed_component_funcs", few)
    monkeypatch.setattr(probing, "_known", {})
    monkeypatch.setattr(matrix, "engine_names", lambda: ["ddp"])
    metafunc = Mock(config=Mock(stash={}, getoption=lambda _: "smoke"))
    matrix.pytest_generate_tests(metafunc)
    return metafunc.parametrize.call_args.args[1]


@pytest.mark.parametrize("only_reconfigured", [False, True])
@pytest.mark.parametrize(
    ("error", "outcome", "words"),
    [
        (ImportError("a circular import"), probing.ModelFails, "a circular import"),
        (ModuleNotFoundError(name="timm"), pytest.skip.Exception, "pip install timm"),
    ],
)
def test_a_model_that_fails_to_import_gets_one_test_and_the_others_theirs(
    monkeypatch, only_reconfigured, error, outcome, words
):
    cases = collected(monkeypatch, error, only_reconfigured)
    (broken,) = (
        case
        for case in cases
        if case.model == "gpt2" and (case.model_config or not only_reconfigured)
    )
    assert "simple_net" in {case.model for case in cases}
    with pytest.raises(outcome, match=words):
        CaseTest(Mock(), []).run(broken)


def preload_the_models():
    sys.modules.pop("harness.run.preloaded_models", None)
    importlib.import_module("harness.run.preloaded_models")


def test_ranks_still_preload_the_models_after_a_broken_one(monkeypatch):
    # transformers reports an import cycle as a RuntimeError.
    functions = [Mock(side_effect=RuntimeError("Failed to import")), Mock()]
    monkeypatch.setattr("components_to_test.registry.non_distributed_component_funcs", functions)
    preload_the_models()
    functions[1].assert_called_once()


def test_a_library_that_a_broken_model_left_half_imported_is_whole_later(monkeypatch, tmp_path):
    (package := tmp_path / "cyclic").mkdir()
    (package / "part.py").touch()
    (package / "__init__.py").write_text("import cyclic.part, os\nos.environ['IT_WORKS']")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        "components_to_test.registry.non_distributed_component_funcs",
        [lambda: importlib.import_module("cyclic")],
    )
    preload_the_models()
    monkeypatch.setenv("IT_WORKS", "")
    assert importlib.import_module("cyclic").part
