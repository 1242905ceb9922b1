"""A suite that was written for `torchrun -m pytest` runs unchanged on our ranks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from harness.results.record import Standing
from harness.results.store import read_results


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(Path(__file__).with_name("torchrun_project"), folder, dirs_exist_ok=True)
    (folder / "hooks.py").rename(folder / "conftest.py")
    return folder


@pytest.fixture(scope="module")
def output(project, warm_python):
    command = [warm_python, "-m", "pytest", "-p", "pytest_shardcheck", "like_megatron.py"]
    flags = ["--dist-backend=emulated", "--dist-torchrun", "2", "--width=3", "-m", "dist"]
    reports = ["--junitxml=out.xml", "--dist-results=results"]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(
        [*command, *flags, *reports],
        cwd=project,
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    ).stdout


@pytest.mark.parametrize(
    ("name", "outcome", "message"),
    [
        ("test_fixtures_and_flags", "passed", ""),
        ("test_only_what_reads_the_rank_is_imported_on_it", "passed", ""),
        ("test_first", "passed", ""),
        ("test_all_skip", "pytest.skip", "needs 8 ranks"),
        ("test_same_ranks", "passed", ""),
        ("test_one_rank_fails", "failure", "rank 1 raised AssertionError: assert (1 * 10) == 0"),
        ("test_new_ranks", "passed", ""),
        ("test_skip_beside_a_failure", "failure", "rank 1 raised KeyError: 'planted'"),
        ("test_skip_beside_a_pass", "passed", ""),
        ("test_xfail", "pytest.xfail", ""),
        ("test_failure_after_an_xfailed_subtest", "failure", "raised KeyError: 'planted'"),
        ("test_skipped_subtest", "passed", ""),
        ("test_no_fixture", "failure", "fixture 'missing' not found"),
        ("test_no_kernel", "pytest.skip", "my_kernel is a compiled CUDA kernel"),
        ("test_id_differs[0]", "failure", "rank 1 did not collect this test"),
        ("test_race", "failure", "mul_ writes it"),
        ("test_unittest", "passed", ""),
        ("test_hang", "failure", "in test_hang"),
        ("test_last", "passed", ""),
    ],
)
def test_outcome(project, output, name, outcome, message):
    case = ElementTree.parse(project / "out.xml").find(f".//testcase[@name='{name}']")
    assert case is not None, output
    endings = [(part.get("type", part.tag), f"{part.get('message')} {part.text}") for part in case]
    ((found, text),) = endings or [("passed", "")]
    assert found == outcome, text
    assert message in text
    assert "pluggy" not in text or name == "test_hang"


def test_the_sessions_fixtures_are_torn_down_on_each_rank(project, output):
    assert sorted(file.name for file in project.glob("farewell-*")) == ["farewell-0", "farewell-1"]


def test_outcomes_are_stored(project, output):
    records = read_results(project / "results")
    outcomes = {record.id.rpartition("::")[2]: record.outcome for record in records}
    assert outcomes["test_first"] is Standing.PASSES
    assert outcomes["test_race"] is Standing.DIVERGES
