"""Two torchrun agents on loopback, as two nodes."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import free_port

pytestmark = pytest.mark.usefixtures("warm_start")

BODIES = """
import os, time
import pytest, torch
import torch.distributed as dist
from harness import launch, spawn
from harness.ranks import CannotPickle

NODE = int(os.environ["GROUP_RANK"])

@pytest.mark.dist(world_size=[1, 2, 3, 4])
def test_sum(dist_env):
    nodes = torch.tensor([NODE])
    dist.all_reduce(nodes)
    assert nodes.item() == dist_env.world_size // 2
    assert os.environ["CUDA_VISIBLE_DEVICES"] == leased(dist_env.rank, dist_env.world_size)

def leased(rank, size):
    return {1: ["a"], 2: "ab", 3: ["a,b", "a,b", "c"], 4: "abca"}[size][rank]

@pytest.mark.dist(world_size=[1, 3])
def test_fails_where_the_nodes_do_not_divide_the_ranks(dist_env):
    assert dist_env.rank < dist_env.world_size - 1, f"the last of {dist_env.world_size}"

@pytest.mark.dist(world_size=2)
def test_raises_on_the_second_node(dist_env):
    if dist_env.rank == 0:
        time.sleep(600)
    print("first words", "." * 2**20, "last words", sep="\\n")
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
@pytest.mark.parametrize("size", [1, 3, 4])
def test_spawn(size):
    assert spawn(node_of, size) == [0, 0, 1, 1][:size]

class Opaque:
    def __reduce__(self):
        return unpickled, (NODE,)

def unpickled(made_on):
    assert made_on == NODE
    return Opaque()

def opaque_on_the_second_node(rank, world_size, port):
    return Opaque() if NODE else torch.ones(2)

@pytest.mark.dist
def test_only_plain_data_leaves_its_node():
    assert spawn(opaque_on_the_second_node, 1)[0].tolist() == [1, 1]
    with pytest.raises(CannotPickle, match="rank 1 returned .* Opaque is not plain data"):
        spawn(opaque_on_the_second_node, 2)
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
        "dist tests: 8 passed, 6 failed, 1 xfailed\n",
        "rank 1 raised ValueError: planted",
        "[rank 1] first words",
        "[rank 1] last words",
        "AssertionError: no such disk",
        "AssertionError: gave up early",
        "AssertionError: half installed",
        "rank 0 raised AssertionError: the last of 1",
        "rank 2 raised AssertionError: the last of 3",
    ):
        assert words in first.stdout, first.stdout + first.stderr
    assert second.stdout == ""
    assert (first.returncode, second.returncode) == (1, 1)


def test_a_checkpoint_check_spreads_over_the_nodes(tmp_path):
    model = shutil.copy(Path(__file__).parents[2] / "examples" / "my_model.py", tmp_path)
    flags = "--engine fsdp2 --check checkpoint --world-size 4 --resume-world-size 3"
    first, second = on_two_nodes(tmp_path, "harness", "check", f"{model}:ratings", *flags.split())
    assert "agrees with DDP" in first.stdout, first.stderr
    assert "ranks that share a GPU" in first.stdout
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), first.stderr
