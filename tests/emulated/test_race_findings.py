"""A race through each interface: the command, a dist test, check, compare, diff and shrink."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import harness
from harness.case import UsageError
from harness.cli.main import main
from harness.judge.verdict import Divergence
from harness.ledger.files import read_ledgers
from harness.results.record import Standing
from harness.results.store import read_results

EXAMPLE = Path(__file__).parents[2] / "examples" / "overlap.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
TORCHRUN += ["--local-addr=127.0.0.1", str(EXAMPLE)]
EMULATED = [sys.executable, "-m", "harness.emulated"]

TESTS = """
import pytest, torch, torch.distributed as dist

@pytest.mark.dist(world_size=2)
@pytest.mark.parametrize("readers", [1, 2])
def test_on_ranks(readers):
    total = torch.ones(2, device="cuda")
    dist.all_reduce(total, async_op=True)
    total.sum()
    if readers == 2:
        total.max()

def test_in_this_process():
    with torch.cuda.stream(torch.cuda.Stream()):
        made = torch.ones(2, device="cuda")
    made.sum()
"""
WAIVER = """
format = 1
[[bug]]
id = "ours"
cause = "We know."
quantity = "race"
signature = { places = ["test_racy.py:9", "test_racy.py:8"] }
"""
BESIDE_A_WAIVER = """
import pytest, torch
from harness.ranks import run_on_ranks

def racy(env=None):
    with torch.cuda.stream(torch.cuda.Stream()):
        made = torch.ones(2, device="cuda")
    made.sum()

def log(env=None): racy()

@pytest.fixture
def logs(): log()

@pytest.fixture
def frees():
    made = torch.ones(2, device="cuda")
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        made.sum()

def test_waived(logs): pass
def test_waived_in_a_fixture_and_wrong(logs): assert False
def test_waived_on_ranks_and_wrong(): assert run_on_ranks(log, world_size=1) == [1]
def test_another_caller(): log(), racy()
def test_racy_and_wrong(): assert racy()
def test_leaves_work(frees): pass
def test_is_not_blamed(): torch.ones(2, device="cuda")
"""
ENGINE = """
import os, torch, torch.distributed as dist, harness

class Reducing:
    def __init__(self, inner):
        self.inner, self.zero_grad = inner, inner.zero_grad

    def step(self):
        gradients = [parameter.grad for parameter in self.inner.param_groups[0]["params"]]
        handles = [dist.all_reduce(g, dist.ReduceOp.AVG, async_op=True) for g in gradients]
        for handle in handles[: len(handles) - int(os.environ["FORGOTTEN"])]:
            handle.wait()
        self.inner.step()

class Overlapped(harness.OptimizerEngine):
    def build(self, model, optimizer_class, **settings):
        return Reducing(optimizer_class(model.parameters(), **settings))
"""


def run(folder, *words, **variables):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | variables
    return subprocess.run(
        words, cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )


def test_the_command_prints_a_race_and_exits_1(tmp_path):
    racy = run(tmp_path, *EMULATED, *TORCHRUN)
    assert racy.returncode == 1, racy.stderr
    assert "tensor: 2.bias.grad" in racy.stderr
    assert run(tmp_path, *EMULATED, *TORCHRUN, "--fixed").returncode == 0


def test_the_command_passes_on_a_status_and_a_signal(tmp_path):
    assert run(tmp_path, *EMULATED, "sh", "-c", "exit 3").returncode == 3
    words = [*EMULATED, "sh", "-c", "echo up; exec sleep 60"]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(30) in (128 + signal.SIGTERM, -signal.SIGTERM)


def test_a_waiver_excuses_its_own_race_in_a_dist_test_and_no_other(tmp_path):
    (tmp_path / "test_racy.py").write_text(TESTS)
    (tmp_path / "waiver.toml").write_text(WAIVER)
    flags = ["--dist-backend=emulated", "--dist-ledger=waiver.toml", "--dist-results=results"]
    done = run(tmp_path, sys.executable, "-m", "pytest", *flags, "--dist-store-all")
    assert "2 failed, 1 xfailed" in done.stdout, done.stdout
    assert '{ places = ["test_racy.py:8", "test_racy.py:11"] }' in done.stdout
    records = {r.id.partition("::")[2]: r for r in read_results(tmp_path / "results")}
    assert {record.outcome for record in records.values()} == {Standing.DIVERGES}
    assert [name for name, record in records.items() if record.known] == ["test_on_ranks[1]"]
    assert dict(records["test_in_this_process"].faults[0].details)["tensor"] == "made"


def test_a_waiver_hides_no_other_failure(tmp_path):
    (tmp_path / "test_racy.py").write_text(BESIDE_A_WAIVER)
    waiver = WAIVER.replace("py:9", "py:racy").replace("py:8", "py:log")
    (tmp_path / "waiver.toml").write_text(waiver)
    flags = ["--dist-backend=emulated", "--dist-ledger=waiver.toml", "-v"]
    output = run(tmp_path, sys.executable, "-m", "pytest", *flags).stdout
    assert "4 failed, 2 passed, 1 xfailed" in output, output
    assert "test_waived XFAIL" in output
    assert "before the error, race" in output


def test_a_refilled_upload_is_found_without_a_later_wait(tmp_path):
    code = "import torch; h = torch.ones(2).pin_memory(); a = h.numpy()"
    done = run(tmp_path, *EMULATED, sys.executable, "-c", code + "; h.cuda(0, True); a.fill(7)")
    assert done.returncode == 1
    assert "code outside torch has written it" in done.stderr


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ('quantity = "race"', "names the two `places`"),
        ('quantity = "race"\nsignature = { places = ["a.py:1"] }', "must be two of"),
        ('quantity = "race"\nsignature = { places = ["a.py:1", "b.py:*"] }', "must be two of"),
        ('quantity = "loss"\nsignature = { places = ["a.py:1", "b.py:2"] }', "engine is missing"),
    ],
)
def test_a_waiver_cannot_be_wider(tmp_path, lines, problem):
    (file := tmp_path / "waiver.toml").write_text(f'format=1\n[[bug]]\nid="a"\ncause="b"\n{lines}')
    with pytest.raises(UsageError, match=problem):
        read_ledgers([file])


@pytest.fixture
def engine(tmp_path, monkeypatch):
    (tmp_path / "overlapped.py").write_text(ENGINE)
    monkeypatch.setenv("FORGOTTEN", "1")
    return f"{tmp_path}/overlapped.py:Overlapped"


def test_check_finds_a_race_between_its_own_reads(engine, monkeypatch):
    """It copies the gradients to the host after the all-reduces, and before the update."""
    with pytest.raises(Divergence, match=r"first bad: race at step 1 \(training\)") as caught:
        harness.check("simple_net", engine)
    assert "missing: wait() on the handle of all_reduce" in str(caught.value)
    monkeypatch.setenv("SHARDCHECK_RACES", "0")
    assert "were not looked for" in str(harness.check("simple_net", engine))


def test_a_race_is_stored_diffed_and_shrunk(engine, tmp_path, monkeypatch, capsys):
    case = ["simple_net", "--engine", engine, "--backend", "emulated", "--accumulate", "2"]
    assert main(["check", *case, "--results", str(tmp_path / "racy")]) == 1
    assert main(["shrink", "--", *case]) == 0
    smallest = capsys.readouterr().out.rpartition("smallest:")[2]
    assert "--accumulate" not in smallest
    monkeypatch.setenv("FORGOTTEN", "0")
    assert main(["check", *case, "--results", str(tmp_path / "fixed")]) == 0
    assert main(["diff", str(tmp_path / "fixed"), str(tmp_path / "racy")]) == 1
    assert main(["diff", str(tmp_path / "racy"), str(tmp_path / "racy")]) == 0


def test_compare_agrees_with_the_fix_of_the_manuals_race(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert harness.compare([*TORCHRUN, "--fixed"], "none", steps=3).backend == "emulated"
