"""--dist-results and --dist-shard, from outside."""

import re

import pytest

import harness.run.records  # noqa: F401 (pytester forgets a later import, and torch cannot reload)
from harness.cli.main import main
from harness.results.store import read_results

TESTS = """
import pytest, harness
from harness.case import Case
from harness.run import runner
from harness.engines.torch.drivers.ddp import DDP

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

def test_unmarked_check():
    harness.check("lora", "ddp", seed=1)

def fail(*_, **__):
    assert False

def test_unmarked_spawn():
    harness.spawn(fail)

def test_unmarked_call():
    harness.ranks.run_on_ranks(fail, world_size=2)
"""


def outcomes(folder):
    return {r.id.rpartition("::")[2]: (r.outcome.value, r.known) for r in read_results(folder)}


@pytest.mark.usefixtures("warm_start")
def test_every_test_that_is_marked_or_starts_ranks_is_stored_under_xdist(pytester):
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
        "numerics-ddp-lora-fp32-ranks:2-seed:1": ("agrees", ""),
        "test_unmarked_check": ("passes", ""),
        "test_unmarked_spawn": ("fails", ""),
        "test_unmarked_call": ("fails", ""),
    }
    for record in read_results(pytester.path / "out"):
        assert (record.row, bool(record.versions["torch"] and record.devices)) == ("mine", True)


@pytest.mark.usefixtures("warm_start")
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
    expected["the run as a whole"] = ("unfinished", "")
    assert outcomes(pytester.path / "out") == expected


TWO = "import pytest\npytestmark = pytest.mark.dist\ndef test_a(): pass\ndef test_b(): pass"


@pytest.fixture
def store(pytester):
    """Runs in this process, which has imported torch already."""

    def run(folder, *flags):
        return pytester.runpytest_inprocess(f"--dist-results={folder}", *flags)

    pytester.makepyfile(TWO)
    return run


@pytest.mark.parametrize(
    ("flags", "status", "last_line"),
    [
        (["-k", "typo"], 1, "REGRESSION: 2 no longer runs, 1 newly fails"),
        (["absent.py"], 1, "REGRESSION: 2 no longer runs, 1 newly fails"),
        (["--dist-ledger=absent.toml"], 1, "REGRESSION: 2 no longer runs, 1 newly fails"),
        (["-k", "test_b"], 1, "REGRESSION: 1 no longer runs, 1 unchanged"),
        (["--collect-only"], 0, "no regression: 2 unchanged"),
    ],
)
def test_a_used_folder_lends_no_result_to_a_later_run(store, capsys, flags, status, last_line):
    store("before")
    store("after")
    store("after", *flags)
    assert main(["diff", "before", "after"]) == status
    assert capsys.readouterr().out.splitlines()[-1] == last_line


def test_shards_and_rows_gather_in_one_folder(store, pytester):
    for flag in ("--dist-shard=1/2", "--dist-shard=2/2", "--dist-row=other"):
        store("out", flag)
    assert [record.left_over for record in read_results(pytester.path / "out")] == [False] * 4


@pytest.mark.parametrize("workers", ["0", "1"])
@pytest.mark.usefixtures("warm_start")
def test_results_that_find_no_room_fail_the_run_without_a_traceback(store, pytester, workers):
    pytester.makeconftest("""
        import errno, pathlib, pytest

        @pytest.hookimpl(wrapper=True, tryfirst=True)
        def pytest_runtest_protocol():
            def full(*_, **__):
                raise OSError(errno.ENOSPC, "No space left on device")

            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(pathlib.Path, "write_text", full)
                return (yield)
    """)
    result = store("out", "-n", workers)
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["--dist-results: not all results were stored: *No space left*"])
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert outcomes(pytester.path / "out") == {"the run as a whole": ("fails", "")}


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
