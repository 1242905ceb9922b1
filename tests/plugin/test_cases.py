"""The `run_case` fixture with a user's models and waivers, from outside."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("warm_start")

MODELS = re.search(
    "```python\n(.*?)```", (Path(__file__).parents[2] / "docs/matrix.md").read_text(), re.DOTALL
)[1]

# These misbehave in the engine alone: not in float64, nor under the hooks of the baseline.
FAULTY_MODELS = """
import time
from components_to_test.registry import non_distributed_component_funcs as registry

def altered(change):
    *parts, criterion = registry.get_callable("my_mlp")()
    build = parts[0]
    def build_altered(checkpoint=False):
        model = build()
        model.register_forward_hook(lambda m, _, out: change(out) if in_the_engine(m) else out)
        return model
    return build_altered, *parts[1:], criterion

def in_the_engine(module):
    import torch
    parameter = next(module.parameters())
    is_reference = parameter.dtype == torch.float64 or parameter._backward_hooks
    under_ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None
    return under_ddp and not is_reference

@registry.register(name="doubled")
def doubled():
    return altered(lambda output: 2 * output - output.detach())

@registry.register(name="crashing")
def crashing():
    return altered(lambda output: 1 / 0)

@registry.register(name="hanging")
def hanging():
    return altered(lambda output: time.sleep(3600))
"""

TESTS = """
import pytest
from harness.case import Case

@pytest.mark.dist
@pytest.mark.parametrize("model, seed", [
    ("my_mlp", 0), ("my_mlp", 1), ("doubled", 0), ("doubled", 1), ("doubled", 2),
    ("crashing", 0), ("crashing", 1), ("hanging", 0),
])
def test_it(run_case, model, seed):
    run_case(Case(model=model, engine="ddp", seed=seed))
"""

LEDGER = """
format = 1
[[bug]]
id = "known"
engine = "ddp"
cause = "Doubled."
when = { seed = 1, model = ["my_mlp", "doubled"] }
quantity = "gradient"
[[bug]]
id = "another-kind"
engine = "ddp"
cause = "Something else."
when = { seed = 2 }
quantity = "buffers"
[[bug]]
id = "known-crash"
engine = "ddp"
cause = "Divides by zero."
when = { seed = 1, model = "crashing" }
crash = "ZeroDivisionError"
[[bug]]
id = "known-hang"
engine = "ddp"
cause = "Sleeps."
when = { model = "hanging" }
crash = "did not finish"
timeout = 2
"""


@pytest.fixture
def run(pytester):
    pytester.makepyfile(my_models=MODELS + FAULTY_MODELS, test_it=TESTS)
    pytester.makefile(".toml", mine=LEDGER)
    flags = ["-v", "--dist-models=my_models.py", "--dist-ledger=mine.toml"]
    return lambda *more: pytester.runpytest_subprocess(*flags, *more, timeout=300)


def test_a_waiver_is_a_strict_xfail_for_one_kind_of_failure(run):
    result = run()
    assert dict(re.findall(r"test_it\[(\S+)\] ([A-Z]+)", result.stdout.str())) == {
        "my_mlp-0": "PASSED",
        "my_mlp-1": "FAILED",
        "doubled-0": "FAILED",
        "doubled-1": "XFAIL",
        "doubled-2": "FAILED",
        "crashing-0": "FAILED",
        "crashing-1": "XFAIL",
        "hanging-0": "XFAIL",
    }
    result.stdout.fnmatch_lines(
        [
            "*XPASS(strict)* the ledger expects known*",
            "*repeat: shardcheck check *my_models.py:doubled --engine ddp*",
            '*{ quantity = "gradient", situation = "training", factor = 2.0, *',
            "cases: 2 agree with DDP, 2 DIVERGE, 2 crash as the ledger says, 1 diverge*1 CRASH",
        ]
    )


def test_runxfail_shows_known_bugs_as_failures(run):
    run("--runxfail", "-k", "1").assert_outcomes(passed=1, failed=2)


def test_a_file_that_registers_nothing_stops_the_run(pytester):
    pytester.makepyfile(empty="")
    result = pytester.runpytest_subprocess("--dist-models=empty.py", timeout=300)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*empty.py registers no model*"])


def test_a_model_that_does_not_train_stops_the_run_by_name(pytester):
    pytester.makepyfile(broken=MODELS.replace("Linear(7, 3)", "Linear(8, 3)"))
    result = pytester.runpytest_subprocess("--dist-models=broken.py", timeout=300)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*my_mlp does not train alone*shapes cannot be multiplied*"])


def test_a_missing_engine_skips_with_its_install_command_and_fails_when_required(pytester):
    pytester.makepyfile(
        """
        import sys, pytest
        from harness.case import Case

        @pytest.mark.dist
        def test_it(run_case, monkeypatch):
            monkeypatch.setitem(sys.modules, "deepspeed", None)
            run_case(Case(model="simple_net", engine="deepspeed"))
        """
    )
    result = pytester.runpytest_subprocess("--dist-require", timeout=300)
    result.assert_outcomes(skipped=1)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["*deepspeed is not installed: *pip install deepspeed*"])


def test_a_model_that_fails_to_import_fails_only_its_own_test(pytester):
    pytester.makepyfile(
        breaking="""
        import sys

        class Cycle:
            def find_spec(self, name, *_):
                if name.startswith("transformers."):
                    raise ImportError("a circular import")

        sys.meta_path.insert(0, Cycle())
        """
    )
    matrix = Path(__file__).parents[2] / "suites" / "test_matrix.py"
    chosen = "(ddp and gpt2) or (fsdp2 and simple_net)"
    result = pytester.runpytest_subprocess("-p", "breaking", matrix, "-k", chosen, timeout=300)
    outcomes = result.parseoutcomes()
    assert (outcomes.get("failed"), outcomes.get("errors")) == (1, None)
    result.stdout.fnmatch_lines(["*gpt2 does not train in plain torch*a circular import*"])
