"""The flags and the end-of-run section. None of these inner runs starts a rank."""

import pytest

import suites
from harness.cli.main import main
from harness.ranks import devices
from pytest_shardcheck import tally

ACCEPT_OLD = "--dist-accept-skip=old"
MIXED = """
from types import SimpleNamespace
import pytest
import harness
from harness.ranks import NotEnoughDevices

pytestmark = pytest.mark.dist

@pytest.mark.parametrize("case", [SimpleNamespace(world_size=n) for n in (2, 2, 4)])
def test_case(case, record_property):
    record_property("shardcheck.library", "engine 1.2")
    record_property("shardcheck.stand_in", "an accelerator")
    record_property("shardcheck.summary", "agree")

@pytest.mark.dist(world_size=[3, 8])
def test_large(): pass

@pytest.mark.parametrize("n", range(2))
def test_devices(n):
    raise NotEnoughDevices("too few GPUs")

@pytest.mark.xfail
def test_known():
    assert False

errors = [OSError("Address already in use")]

@harness.rerun_if_address_is_in_use()
def test_retry():
    if errors:
        raise errors.pop()
"""


@pytest.fixture
def run(pytester):
    def run(*flags):
        return pytester.runpytest_subprocess("-p", "harness.plugin", *flags, timeout=300)

    return run


@pytest.mark.parametrize("workers", ["0", "2"])
def test_summary(pytester, run, workers):
    pytester.makepyfile(
        test_mixed=MIXED, test_absent="import pytest; pytest.skip('gone', allow_module_level=True)"
    )
    flags = ["--dist-backend=gloo", "--dist-max-world-size=2", "--dist-require"]
    result = run("-m", "dist", "-n", workers, *flags)
    result.stdout.fnmatch_lines(
        [
            "*= shardcheck =*",
            "ranks: gloo on CPU (no GPU was used)",
            "versions: torch 2.*, engine 1.2",
            "CPU stand-ins: an accelerator",
            "dist tests: 3 passed, 2 skipped, 1 xfailed, 3 deselected by --dist-max-world-size",
            "cases: 2 agree",
            "retried 1 x: test_retry after OSError: Address already in use",
            "skipped:",
            "  2 x too few GPUs",
            "*test_mixed.py::test_devices*",
            "modules skipped at collection:",
            "  1 x gone",
            "*test_absent.py",
            "--dist-require: these skips fail the run",
        ],
        consecutive=True,
    )
    assert result.ret == pytest.ExitCode.TESTS_FAILED


@pytest.mark.parametrize(
    ("marks", "flags", "exit_code"),
    [
        ("pytest.mark.dist, pytest.mark.skip", [], 0),
        ("pytest.mark.dist, pytest.mark.skip", ["--dist-require"], 1),
        ("pytest.mark.dist, pytest.mark.xfail", ["--dist-require"], 0),
        ("pytest.mark.dist, pytest.mark.skip('too old')", ["--dist-require", ACCEPT_OLD], 0),
        ("pytest.mark.dist, pytest.mark.skip('no GPU')", ["--dist-require", ACCEPT_OLD], 1),
        ("pytest.mark.skip", ["--dist-require"], 0),
        ("pytest.importorskip('absent'), pytest.mark.dist", ["--dist-require"], 1),
    ],
)
def test_only_skipped_dist_tests_fail_a_required_run(pytester, marks, flags, exit_code):
    pytester.makepyfile(f"import pytest\npytestmark = [{marks}]\ndef test_it(): assert False")
    assert pytester.runpytest_inprocess("-p", "harness.plugin", *flags).ret == exit_code


SKIPS = """
import pytest

@pytest.mark.dist
def test_absent():
    pytest.skip("not installed")

def test_plain(): pass
"""


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["-m", "dist"], "all that were selected were skipped"),
        (["-m", "dist", "-n", "1"], "all that were selected were skipped"),
        (["-m", "dist and not slow", "-k", "typo"], "none matches -k 'typo'"),
        (["-m", "dist", "--collect-only"], None),
        (["-m", "not (slow or dist)"], None),
        ([], None),
    ],
)
def test_a_run_that_asks_for_dist_tests_must_run_one(pytester, flags, why):
    pytester.makepyfile(SKIPS)
    result = pytester.runpytest_inprocess("-p", "harness.plugin", "--dist-backend=gloo", *flags)
    said = [line for line in result.outlines if line.startswith("no dist test ran")]
    assert (result.ret, said) == ((5, [f"no dist test ran: {why}"]) if why else (0, []))


def test_shardcheck_run_asks_for_dist_tests_whatever_its_markers(pytester, monkeypatch, capsys):
    monkeypatch.setattr(suites, "__file__", str(pytester.makepyfile(SKIPS)))
    assert main(["run", "-m", "not slow", "--dist-backend=gloo"]) == 5
    assert "no dist test ran" in capsys.readouterr().out


def test_a_run_without_dist_tests_has_no_section_and_no_torch(pytester, run):
    pytester.makepyfile("import sys, harness\ndef test_it(): assert 'torch' not in sys.modules")
    result = run()
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*= shardcheck =*")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--dist-backend=nccl", "needs a GPU"),
        ("--dist-tier=huge", "smoke"),
        ("--dist-timeout=0", "positive number"),
        ("--dist-max-world-size=two", "positive integer"),
    ],
)
def test_wrong_usage(pytester, monkeypatch, flag, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = pytester.runpytest_inprocess("-p", "harness.plugin", flag)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr.str()


def test_tests_that_chose_gloo_are_not_counted_as_gpu_tests(monkeypatch):
    monkeypatch.setattr(devices, "gpu_names", lambda: ("H100", "H100"))
    monkeypatch.setattr(devices.settings, "backend", "auto")
    run = tally.Tally()
    run.facts["backend"]["gloo"] = 3
    assert next(run.lines()) == (
        "ranks: nccl on 2 x H100, one GPU a rank; but 3 of the tests chose gloo"
    )
