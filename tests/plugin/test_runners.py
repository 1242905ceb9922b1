"""What real runners do around the plugin: faults, warnings, coverage, debugging, shared GPUs."""

import json
import os
import subprocess
import sys

import pytest

BODIES = """
import os, time, warnings
import pytest, torch
import torch.distributed as dist
import measured

on_two = pytest.mark.dist(world_size=2)

@on_two
def test_warns(dist_env):
    warnings.warn("of both", DeprecationWarning)
    measured.only_on_ranks(dist_env.rank)

@on_two
@pytest.mark.filterwarnings("error:of one")
def test_warning_as_error(dist_env):
    if dist_env.rank == 1:
        warnings.warn("of one")

@pytest.mark.dist(world_size=2, timeout=4)
def test_other_collective(dist_env):
    dist.all_reduce(torch.ones(3)) if dist_env.rank else dist.broadcast(torch.ones(3), 1)

@pytest.mark.dist(world_size=2, fresh=True)
def test_destroys_its_own_group():
    dist.destroy_process_group()

@on_two
def test_breakpoint(dist_env):
    secret = 40 + dist_env.rank
    breakpoint()
    dist.barrier()

@on_two
def test_post_mortem(dist_env):
    secret = 50 + dist_env.rank
    raise KeyError

@pytest.mark.dist(world_size=[1, 2] * 4)
def test_alone_on_its_devices(dist_env):
    if dist_env.rank == 0:
        devices = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        for device in devices:
            os.mkdir(device)
        time.sleep(0.1)
        for device in devices:
            os.rmdir(device)
"""
MEASURED = "def only_on_ranks(rank):\n    if rank:\n        return 1\n    return 0\n"


@pytest.fixture
def run(tmp_path, warm_python):
    (tmp_path / "test_bodies.py").write_text(BODIES)
    (tmp_path / "measured.py").write_text(MEASURED)

    def run(flags, typed=None, **variables):
        variables |= {"PYTHONPATH": os.pathsep.join(sys.path), "SHARDCHECK_LEASES": "leases"}
        command = [warm_python, "-m", "pytest", "-p", "harness.plugin", "--dist-backend=gloo"]
        return subprocess.run(
            [*command, *flags],
            cwd=tmp_path,
            env=os.environ | variables,
            input=typed,
            capture_output=True,
            text=True,
            timeout=300,
        )

    return run


def test_warnings_coverage_and_causes_come_back(run, tmp_path):
    output = run(["-k", "not alone and not mortem", "--cov=measured", "--cov-report=json"]).stdout
    assert "DeprecationWarning: of both [rank 0] [rank 1]" in output
    assert "E   UserWarning: of one [rank 1]" in output.replace("E" + " " * 11, "E   ")
    assert "rank 0: last collective: gloo:broadcast of (3,)" in output
    assert "rank 1: last collective: gloo:all_reduce of (3,)" in output
    assert "run pytest -s --dist-debug=RANK" in output
    assert "dist tests: 2 passed, 3 failed" in output
    report = json.loads((tmp_path / "coverage.json").read_text())
    assert report["files"]["measured.py"]["executed_lines"] == [1, 2, 3, 4]


def test_one_rank_can_be_debugged(run):
    flags = ["-s", "--dist-debug=1", "-k"]
    done = run([*flags, "breakpoint"], typed="p secret\ncontinue\n")
    assert done.returncode == 0, done.stdout
    assert "(Pdb, rank 1) 41" in done.stdout
    # The other rank has failed long before.
    done = run([*flags, "mortem"], typed="time.sleep(3)\np secret\ncontinue\n")
    assert "(Pdb, rank 1) 51" in done.stdout
    assert "add -s" in run(["--dist-debug=1"]).stderr


def test_xdist_workers_never_meet_on_a_device(run):
    done = run(["-k", "alone", "-n2", "--dist-require"], SHARDCHECK_DEVICES="a,b")
    assert done.returncode == 0, done.stdout
    assert "dist tests: 8 passed" in done.stdout


@pytest.mark.parametrize(("flags", "status"), [([], 1), (["--dist-share-gpus"], 0)])
def test_sharing_is_said_and_fails_a_required_run(run, flags, status):
    done = run(["-k", "test_warns", "--dist-require", *flags], SHARDCHECK_DEVICES="a")
    assert "but in 1 of the tests ranks shared a GPU" in done.stdout
    assert done.returncode == status


def test_a_short_soak():
    command = [sys.executable, "-m", "benchmarks.soak", "40"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert "40 of 40 outcomes are right" in done.stdout, done.stdout + done.stderr
    assert done.returncode == 0, done.stdout
