"""Test classes of DeepSpeed's and torch's kinds, in `project`, run unchanged on our ranks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from harness.results.record import Standing
from harness.results.store import read_results


def run_pytest(python, folder, *arguments):
    command = [python, "-m", "pytest", "-p", "pytest_shardcheck", *arguments]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, timeout=900
    ).stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(Path(__file__).with_name("project"), folder, dirs_exist_ok=True)
    (folder / "hooks.py").rename(folder / "conftest.py")
    return folder


@pytest.fixture(scope="module")
def output(project, warm_python):
    flags = ["--dist-backend=emulated", "-m", "dist", "--dist-max-world-size=9"]
    reports = ["--junitxml=out.xml", "--dist-results=results"]
    return run_pytest(warm_python, project, "like_deepspeed.py", "like_torch.py", *flags, *reports)


@pytest.mark.parametrize(
    ("name", "outcome", "message"),
    [
        ("test_sizes", "passed", ""),
        ("test_fixture", "passed", ""),
        ("test_file_was_imported_before_the_fork", "passed", ""),
        ("test_one_rank_fails", "failure", "rank 1 raised AssertionError: assert (1 * 10) == 0"),
        ("test_skip", "pytest.skip", "not today"),
        ("test_one_rank_skips", "failure", "must all skip for one reason, or none"),
        ("test_xfail", "pytest.xfail", ""),
        ("test_too_few_gpus", "pytest.skip", "it needs 9 GPUs, and there are 8"),
        ("test_same_group[1]", "passed", ""),
        ("test_none_is_set", "passed", ""),
        ("test_skip_in_a_queue", "pytest.skip", "rank 0 of 1"),
        ("test_rank_failing_-1", "passed", ""),
        ("test_rank_failing_1", "failure", "rank 1 raised AssertionError"),
        ("test_skip_code", "pytest.skip", "no GPU peer access"),
        ("test_skip_beside_a_failure", "failure", "rank 1 raised KeyError: 'planted"),
        ("test_other_exit_code", "failure", "rank 1 called sys.exit(3)"),
        ("test_expected_failure", "pytest.xfail", ""),
        ("test_warning", "passed", ""),
        ("test_no_kernel", "pytest.skip", "my_kernel is a compiled CUDA kernel"),
        ("test_no_kernel_beside_a_failure", "failure", "rank 1 raised KeyError: 'planted"),
        ("test_failure_after_no_kernel", "failure", "raised KeyError: 'planted"),
        ("test_hang", "failure", "in test_hang"),
        ("test_race", "failure", "mul_ writes it"),
        ("test_1_skips", "pytest.skip", "call 1"),
        ("test_2_has_the_same_ranks", "passed", ""),
        ("test_3_fails", "failure", "rank 1 raised AssertionError"),
        ("test_4_has_new_ranks", "passed", ""),
        ("test_fsdp_cuda", "passed", ""),
        ("test_dtensor", "passed", ""),
        ("test_threads", "passed", ""),
        ("test_one_thread_fails", "failure", "Thread 1 exited with exception"),
    ],
)
def test_outcome(project, output, name, outcome, message):
    case = ElementTree.parse(project / "out.xml").find(f".//testcase[@name='{name}']")
    assert case is not None, output
    endings = [(part.get("type", part.tag), f"{part.get('message')} {part.text}") for part in case]
    found, text = endings[0] if endings else ("passed", "")
    assert found == outcome, text
    assert message in text


def test_they_count_as_dist_tests(project, output):
    assert "dist tests: 13 passed, 11 failed, 6 skipped, 2 xfailed, 1 deselected by" in output
    stored = {record.id: record.outcome for record in read_results(project / "results")}
    assert stored["like_deepspeed.py::TestOnRanks::test_sizes"] is Standing.PASSES
    assert stored["like_torch.py::Continuous::test_3_fails"] is Standing.FAILS
    assert stored["like_torch.py::Processes::test_race"] is Standing.DIVERGES


def test_a_run_without_the_flag_keeps_its_own_launcher(project, warm_python):
    output = run_pytest(warm_python, project, "like_deepspeed.py", "-k", "test_sizes")
    assert "the project's own launcher was called" in output
    assert "dist tests" not in output
