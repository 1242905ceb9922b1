"""What `make gpu-check` makes of a part's ending, and which cases it takes."""

import pytest

from benchmarks.gpu_check.__main__ import Outcome, Run

TESTS = """
import os, signal, time

def test_first():
    assert {passes}

def test_second():
    os.kill(os.getppid(), signal.SIGALRM)  # which tells `timeout` that the time is up
    time.sleep(60)
"""


@pytest.fixture
def run(tmp_path, request, monkeypatch):
    monkeypatch.chdir(request.config.rootpath)
    return Run(tmp_path, "gloo", seconds=120)


@pytest.mark.parametrize(
    ("passes", "must_finish", "outcome"),
    [
        (True, False, Outcome.UNFINISHED),
        (True, True, Outcome.FAILED),
        (False, False, Outcome.FAILED),
    ],
)
def test_a_part_that_is_cut_off(run, tmp_path, passes, must_finish, outcome):
    (file := tmp_path / "test_part.py").write_text(TESTS.format(passes=passes))
    assert run.pytest("part", [str(file)], must_finish=must_finish) is outcome
    assert "not reached: 1;" in (tmp_path / "summary.txt").read_text()
    assert (tmp_path / "tracebacks.txt").exists() != passes


def test_an_engines_part_has_its_cases_alone(run, tmp_path):
    flags = ["--dist-tier=full", "--only-engine=fsdp2", "--collect-only"]
    assert run.pytest("part", ["suites/test_matrix.py", *flags]) is Outcome.PASSED
    cases = [line for line in (tmp_path / "part.log").read_text().split() if "test_engine[" in line]
    assert any("offload:true" in case for case in cases)
    assert all("-fsdp2-" in case for case in cases)
