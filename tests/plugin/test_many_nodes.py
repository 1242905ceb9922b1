"""Two torchrun agents on loopback, as two nodes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from harness import free_port

BODIES = """
import os, time
import pytest, torch
import torch.distributed as dist
from harness import launch, spawn

NODE = int(os.environ["GROUP_RANK"])

@pytest.mark.dist(world_size=[1, 2, 3, 4])
def test_sum(dist_env):
    nodes = torch.tensor([NODE])
    dist.all_reduce(nodes)
    assert nodes.item() == dist_env.world_size // 2
    shared = "abca"[dist_env.rank] if dist_env.world_size == 4 else "ab"[NODE]
    assert os.environ["CUDA_VISIBLE_DEVICES"] == shared

@pytest.mark.dist(world_size=2)
def test_raises_on_the_second_node(dist_env):
    if dist_env.rank == 0:
        time.sleep(600)
    print("last words")
    raise ValueError("planted")

@pytest.fixture
def broken_on_the_second_node():
    assert NODE == 0, "no such disk"

@pytest.mark.dist(world_size=2)
def test_fixture(broken_on_the_second_node): pass

@pytest.fixture
def known_on_the_second_node():
    if NODE:
        pytest.xfail("known")

@pytest.mark.dist(world_size=2)
def test_xfails(known_on_the_second_node): pass

@pytest.mark.dist(world_size=2, preload=["broken_on_the_second_node"])
def test_preload(): pass

def node_of(rank, world_size, port):
    launch(rank, world_size, port)
    dist.barrier()
    return NODE

@pytest.mark.dist
def test_never_spawns_on_the_second_node():
    assert NODE == 0, "gave up early"
    spawn(node_of, 2)

@pytest.mark.dist
@pytest.mark.parametrize("size", [3, 4])
def test_spawn(size):
    assert spawn(node_of, size) == [0, 0, 1, 1]
"""


def on_two_nodes(folder, *command):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    variables |= {"SHARDCHECK_DEVICES": "a,b,c", "SHARDCHECK_LEASES": "leases"}

    def agent(node):
        return subprocess.run(
            [*torchrun, f"--node-rank={node}", "-m", *command],
            cwd=folder,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=300,
        )

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(agent, range(2)))


def test_the_first_node_reports_what_went_wrong_on_any_and_all_fail(tmp_path):
    (tmp_path / "test_bodies.py").write_text(BODIES)
    (tmp_path / "broken_on_the_second_node.py").write_text(
        "import os\nassert os.environ['GROUP_RANK'] == '0', 'half installed'"
    )
    first, second = on_two_nodes(tmp_path, "pytest", "-p", "harness.plugin", "-vm", "dist")
    for words in (
        "on each of 2 nodes",
        "3 passed, 4 failed, 1 skipped, 1 xfailed, 2 deselected, as 2 nodes cannot share them out",
        "rank 1 raised ValueError: planted",
        "[rank 1] last words",
        "AssertionError: no such disk",
        "AssertionError: gave up early",
        "AssertionError: half installed",
        "2 nodes cannot share out 3 ranks evenly",
    ):
        assert words in first.stdout, first.stdout + first.stderr
    assert second.stdout == ""
    assert (first.returncode, second.returncode) == (1, 1)


def test_a_checkpoint_check_spreads_over_the_nodes(tmp_path):
    arguments = "simple_net --engine fsdp2 --check checkpoint --world-size 4 --resume-world-size 2"
    first, second = on_two_nodes(tmp_path, "harness", "check", *arguments.split())
    assert "agrees with DDP" in first.stdout, first.stderr
    assert "ranks that share a GPU" in first.stdout
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), first.stderr
