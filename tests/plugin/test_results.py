"""--dist-results and --dist-shard, from outside."""

import re

import pytest

from harness.results.store import read_results

TESTS = """
import pytest, harness
from harness.case import Case
from harness.checks import runner
from harness.engines.ddp import DDP

class NeverClears(DDP):
    def zero_grad(self):
        pass

@pytest.mark.dist
@pytest.mark.parametrize("case", [Case(model="simple_net", engine="ddp", seed=n) for n in range(3)])
def test_case(case, run_case, monkeypatch):
    if case.seed:
        engine = NeverClears if case.seed == 1 else "no class"
        monkeypatch.setattr(runner, "engine_class", lambda _: engine)
    run_case(case)

@pytest.mark.dist
def test_own_check():
    harness.check("lora", "ddp")

@pytest.mark.dist
def test_fails():
    assert 1 == 2

@pytest.mark.dist
@pytest.mark.xfail(reason="as expected")
def test_expected():
    assert 1 == 2

@pytest.mark.dist
@pytest.mark.skip(reason="no reason")
def test_skipped(): pass

def test_plain(): pass
"""


def outcomes(folder):
    return {r.id.rpartition("::")[2]: (r.outcome.value, r.known) for r in read_results(folder)}


def test_every_dist_test_is_stored_under_xdist(pytester):
    pytester.makepyfile(TESTS)
    pytester.runpytest_subprocess("-n", "2", "--dist-results=out", "--dist-row=mine", timeout=300)
    case = "numerics-ddp-simple_net-fp32-ranks:2"
    assert outcomes(pytester.path / "out") == {
        case: ("agrees", ""),
        f"{case}-seed:1": ("diverges", ""),
        f"{case}-seed:2": ("crashes", ""),
        "numerics-ddp-lora-fp32-ranks:2": ("agrees", ""),
        "test_own_check": ("passes", ""),
        "test_fails": ("fails", ""),
        "test_expected": ("fails", "as expected"),
        "test_skipped": ("skipped", ""),
    }
    for record in read_results(pytester.path / "out"):
        assert (record.row, bool(record.versions["torch"] and record.devices)) == ("mine", True)


def test_a_killed_run_keeps_what_came_before_and_names_where_it_was(pytester):
    pytester.makepyfile("""
        import os, pytest
        pytestmark = pytest.mark.dist
        def test_first(): pass
        def test_killed(): os.kill(os.getpid(), 9)
        def test_never(): pass
    """)
    pytester.runpytest_subprocess("--dist-results=out", timeout=300)
    expected = {"test_first": ("passes", ""), "test_killed": ("unfinished", "")}
    assert outcomes(pytester.path / "out") == expected


def test_shards_are_even_and_hold_each_test_once(pytester):
    pytester.makepyfile(
        "import pytest\n@pytest.mark.parametrize('n', range(10))\ndef test(n): pass"
    )
    runs = [pytester.runpytest("-v", f"--dist-shard={index}/3") for index in (1, 2, 3)]
    parts = [re.findall(r"test\[(\d)\] PASSED", run.stdout.str()) for run in runs]
    assert sorted(map(len, parts)) == [3, 3, 4]
    assert sorted(number for part in parts for number in part) == list("0123456789")


@pytest.mark.parametrize("flag", ["--dist-shard=0/2", "--dist-shard=3/2", "--dist-results=a.py/x"])
def test_a_wrong_flag_stops_the_run(pytester, flag):
    pytester.makepyfile(a="")
    assert pytester.runpytest(flag).ret == pytest.ExitCode.USAGE_ERROR
