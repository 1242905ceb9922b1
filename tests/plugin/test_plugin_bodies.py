"""Marked bodies, seen from outside. One inner run serves all, since each costs a forkserver."""

import subprocess
from xml.etree import ElementTree

import pytest

BODIES = """
import os, threading, time, unittest
import pytest
import harness
from harness import ranks

on_two = pytest.mark.dist(world_size=2)

@pytest.mark.dist(world_size=[1, 3])
def test_sum(dist_env):
    import torch
    x = torch.ones(1, device=dist_env.device)
    torch.distributed.all_reduce(x)
    assert x.item() == dist_env.world_size

@pytest.mark.dist(world_size=[2])
def test_without_dist_env():
    assert os.environ["WORLD_SIZE"] == "2"

@on_two
def test_assert(dist_env):
    print("hello from", dist_env.rank)
    assert dist_env.rank * 10 == 0

@pytest.fixture
def parent_pid(monkeypatch):
    monkeypatch.setenv("FROM_FIXTURE", "yes")
    return os.getpid()

@pytest.fixture
def lock():
    return threading.Lock()

@on_two
@pytest.mark.parametrize("n", [7])
@pytest.mark.usefixtures("lock")
def test_fixtures(dist_env, parent_pid, tmp_path, n):
    assert (n, tmp_path.is_dir(), os.environ["FROM_FIXTURE"]) == (7, True, "yes")
    assert parent_pid != os.getpid()

@on_two
def test_unpicklable(dist_env, lock): pass

@on_two
class TestClass:
    def setup_method(self):
        self.value = 5

    @pytest.mark.dist(timeout=200)
    def test_method(self, dist_env):
        assert (self.value, dist_env.world_size) == (5, 2)

@on_two
@harness.parameterize("a", [1, 2])
@harness.parameterize("b", "xy")
def test_parameterize(dist_env, a, b):
    assert (a, b) != (2, "x")

@on_two
def test_skip(dist_env):
    import torch
    if dist_env.rank == 1:
        pytest.skip("not today")
    torch.distributed.barrier()

@on_two
def test_skip_beside_failure(dist_env):
    if dist_env.rank == 0:
        pytest.skip("not today")
    time.sleep(0.2)
    raise KeyError("real")

@on_two
def test_xfail(dist_env):
    pytest.xfail("known")

@on_two
@pytest.mark.xfail(raises=LookupError, strict=True)
@pytest.mark.parametrize("error", [KeyError, ValueError])
def test_xfail_raises(error):
    raise error("planted")

@on_two
async def test_async(): pass

@on_two
class TestUnit(unittest.TestCase):
    def test_unittest(self): pass

@pytest.mark.dist(worldsize=2)
def test_unknown_keyword(): pass

@pytest.mark.dist(world_size=[])
def test_no_sizes(): pass

@pytest.mark.dist(2)
def test_positional(): pass

@pytest.mark.dist
def test_dist_env_on_bare_marker(dist_env): pass

def sleeper(rank, world_size, port):
    time.sleep(600)

@pytest.mark.dist(timeout=0.5)
def test_bare_timeout():
    harness.spawn(sleeper)

def pid(dist_env):
    return os.getpid()

@pytest.mark.dist(fresh=True)
def test_bare_fresh():
    assert ranks.run_on_ranks(pid, world_size=1) != ranks.run_on_ranks(pid, world_size=1)

@pytest.mark.dist
def test_flags_reach_settings():
    assert (ranks.settings.timeout, ranks.settings.fresh) == (123, False)

@pytest.mark.dist(world_size=1, pool="patched")
def test_patch():
    os.patched = True

@pytest.mark.dist(world_size=1, pool="patched")
def test_same_pool():
    assert os.patched

@pytest.mark.dist(world_size=1)
def test_other_pool():
    assert not hasattr(os, "patched")

@pytest.mark.dist(world_size=1, preload=["filelock"])
def test_preload():
    import sys
    assert "filelock" in sys.modules
"""

TWIN = """
import pytest

@pytest.mark.dist(world_size=1)
@pytest.mark.parametrize("folder", ["{0}"])
def test_twin(folder):
    assert folder == "{0}"
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory, warm_python):
    root = tmp_path_factory.mktemp("bodies")
    (root / "test_bodies.py").write_text(BODIES)
    for folder in ("left", "right"):
        (root / folder).mkdir()
        (root / folder / "test_twin.py").write_text(TWIN.format(folder))
    flags = ["--import-mode=importlib", "--dist-timeout=123", "--dist-backend=gloo"]
    output = subprocess.run(
        [warm_python, "-m", "pytest", "-p", "harness.plugin", "--junitxml=out.xml", *flags],
        cwd=root,
        capture_output=True,
        text=True,
        timeout=600,
    ).stdout
    results = {}
    for case in ElementTree.parse(root / "out.xml").iter("testcase"):
        verdicts = [(each.get("type", each.tag), each.get("message")) for each in case]
        results[case.get("name")] = verdicts[0] if verdicts else ("passed", "")
    return results, output


@pytest.mark.parametrize(
    ("name", "outcome", "message"),
    [
        ("test_sum[1ranks]", "passed", ""),
        ("test_sum[3ranks]", "passed", ""),
        ("test_without_dist_env[2ranks]", "passed", ""),
        ("test_assert", "failure", "rank 1 raised AssertionError: assert (1 * 10) == 0"),
        ("test_fixtures[7]", "passed", ""),
        ("test_unpicklable", "failure", "fixture or parameter 'lock' cannot be pickled"),
        ("test_method", "passed", ""),
        ("test_parameterize", "failure", "failed with a=2, b='x'"),
        ("test_skip", "pytest.skip", "not today"),
        ("test_skip_beside_failure", "failure", "rank 1 raised KeyError"),
        ("test_xfail", "pytest.xfail", "known"),
        ("test_xfail_raises[KeyError]", "pytest.xfail", ""),
        ("test_xfail_raises[ValueError]", "failure", "ValueError: planted"),
        ("test_async", "failure", "the body never ran"),
        ("test_unittest", "error", "from a TestCase, call spawn"),
        ("test_unknown_keyword", "error", "'worldsize'; choose from world_size, timeout"),
        ("test_no_sizes", "error", "world_size must be a positive integer"),
        ("test_positional", "error", "keywords only"),
        ("test_dist_env_on_bare_marker", "error", "dist_env needs"),
        ("test_bare_timeout", "failure", "did not finish the call in 0.5 s"),
        ("test_bare_fresh", "passed", ""),
        ("test_flags_reach_settings", "passed", ""),
        ("test_same_pool", "passed", ""),
        ("test_other_pool", "passed", ""),
        ("test_preload", "passed", ""),
        ("test_twin[left]", "passed", ""),
        ("test_twin[right]", "passed", ""),
    ],
)
def test_outcome(run, name, outcome, message):
    results, _ = run
    assert results[name][0] == outcome, results[name]
    assert message in results[name][1]


def test_output_is_captured_and_labelled(run):
    _, output = run
    assert "[rank 1] hello from 1" in output.partition("Captured stdout call")[2]


def test_summary_names_a_preloaded_library(run):
    _, output = run
    assert ", filelock " in output.partition("\nversions: torch ")[2].splitlines()[0]
