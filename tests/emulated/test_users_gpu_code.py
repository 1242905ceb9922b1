"""What users wrote for GPUs, unchanged, on emulated ones."""

import importlib.util
import os
import subprocess
import sys

import pytest

import harness
from harness import emulated
from harness.judge.verdict import CannotJudge

TESTS = """
import os, pytest, torch, harness
import torch.distributed as dist

pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

def worker(rank, world_size, port):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"tcp://127.0.0.1:{port}", rank=rank, world_size=world_size)
    ones = torch.ones(1).cuda()
    dist.all_reduce(ones)
    assert ones.item() == 2 and os.environ["THEIR_SITECUSTOMIZE"] == "ran"

@pytest.mark.dist
def test_by_torchs_spawn():
    os.environ.pop("THEIR_SITECUSTOMIZE")
    torch.multiprocessing.spawn(worker, (2, harness.free_port()), nprocs=2)

@pytest.mark.dist(world_size=2)
def test_that_forgets_the_device():
    dist.all_reduce(torch.ones(1))

@pytest.mark.dist(world_size=1)
def test_that_needs_a_real_kernel():
    torch._cslt_compress(torch.ones(2, 2).cuda())
"""
MODEL = """
import os, torch
from torch import nn

SHIFT = torch.linspace(0, 1, 4).cuda()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8, device="cuda"), nn.Linear(8, 3).cuda()
        with open(__file__ + ".builds", "a") as builds:
            print(os.getpid(), file=builds)

    def forward(self, x):
        return self.last(self.first(x.cuda() + SHIFT.to(x.dtype)).tanh())

def model():
    batches = [(torch.randn(4, 4, device="cuda"), torch.randint(3, (4,))) for _ in range(32)]
    return Net, batches, batches, torch.optim.SGD, nn.CrossEntropyLoss(torch.ones(3).cuda())

class Unpooling(nn.Linear):
    def forward(self, x):
        pooled = nn.functional.max_pool1d(super().forward(x), 2, return_indices=True)
        return nn.functional.max_unpool1d(*pooled, 2)

def unpooling():
    return (lambda: Unpooling(4, 4), *model()[1:4], nn.CrossEntropyLoss())
"""
HYBRID_ADAM = """
import pytest, torch

@pytest.mark.dist(world_size=1)
def test_adam():
    from colossalai.nn.optimizer import HybridAdam

    weights = [torch.nn.Parameter(torch.ones(40, device="cuda")) for _ in range(2)]
    for weight, kind in zip(weights, (HybridAdam, torch.optim.AdamW)):
        weight.grad = torch.arange(40.0).cuda()
        kind([weight], lr=0.1, weight_decay=0.5).step()
    torch.testing.assert_close(*weights)

@pytest.mark.dist(world_size=1)
def test_inference_kernels():
    from colossalai.kernel.kernel_loader import InferenceOpsLoader

    InferenceOpsLoader().load()
"""
KERNEL_AT_IMPORT = """
import torch
from harness.emulated.refusals import cannot_run

raise cannot_run("my_kernel")
"""
QUOTES_A_REFUSAL = """
import torch
from harness.emulated.refusals import cannot_run

def test_log():
    log = f"falling back, as {cannot_run('my_kernel')} The loss is nan."
    assert "nan" not in log, log
"""
ENDS_AFTER_BACKWARD = """
import os, sys, time, torch

class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.1)

statuses = set()
for device in ["cuda:0", "cuda:1"] * 5:
    if child := os.fork():
        statuses.add(os.waitpid(child, 0)[1])
        continue
    # On one core, and with the GIL held, autograd's thread is late to free the pass.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    sys.setswitchinterval(1000)
    slow_exit = SlowExit()
    (2 * torch.ones(4, device=device, requires_grad=True)).sum().backward()
    break
else:
    print("statuses:", statuses)
"""


def run(folder, *words):
    return subprocess.run(
        [sys.executable, *words],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    ).stdout


def run_tests(folder, text):
    (folder / "test_theirs.py").write_text(text)
    return run(folder, "-m", "pytest", "-v", "-p", "harness.plugin", "--dist-backend=emulated")


@pytest.fixture
def model_file(tmp_path):
    (tmp_path / "on_gpu.py").write_text(MODEL)
    return tmp_path / "on_gpu.py"


def test_their_own_dist_tests(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['THEIR_SITECUSTOMIZE']='ran'")
    (tmp_path / "conftest.py").write_text("import torch")
    output = run_tests(tmp_path, TESTS)
    for words in (
        "dist tests: 1 passed, 1 failed, 1 skipped",
        "No backend type associated with device type cpu",
        f"aten::_cslt_compress {emulated.NO_KERNEL}",
        "ranks: emulated GPUs (no GPU was used)",
    ):
        assert words in output, output


@pytest.mark.skipif(not importlib.util.find_spec("colossalai"), reason="needs colossalai")
def test_a_cuda_kernel_has_a_named_stand_in_or_is_a_skip(tmp_path):
    (tmp_path / "test_at_import.py").write_text(KERNEL_AT_IMPORT)
    (tmp_path / "test_quoting.py").write_text(QUOTES_A_REFUSAL)
    output = run_tests(tmp_path, HYBRID_ADAM)
    assert "1 failed, 1 passed, 2 skipped" in output.splitlines()[-1], output
    assert "dist tests: 1 passed, 1 skipped" in output, output
    assert "ColossalAI's fused optimizer kernels, by torch's ops" in output


def test_a_command_gets_the_chosen_gpus_and_its_stand_ins_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    code = (
        "import torch; print(torch.cuda.device_count(), 'GPUs')\n"
        "with torch.cuda.graph(torch.cuda.CUDAGraph()): torch.ones(1, device='cuda')"
    )
    output = run(tmp_path, "-m", "harness.emulated", sys.executable, "-c", code)
    assert "2 GPUs\nshardcheck: stand-ins for CUDA graphs" in output, output


def test_a_script_that_ends_right_after_a_backward_pass_exits_cleanly(tmp_path):
    output = run(tmp_path, "-m", "harness.emulated", sys.executable, "-c", ENDS_AFTER_BACKWARD)
    assert "statuses: {0}" in output, output
    assert "Traceback" not in output, output


def test_a_model_that_runs_only_on_a_gpu_is_judged_and_never_built_here(model_file):
    result = harness.check(f"{model_file}:model", "fsdp2", backend="emulated")
    assert "ran with: emulated GPUs" in str(result)
    assert "nccl" not in str(result).lower()
    assert (result.stand_ins, result.case.optimizer) == ((), "sgd")
    assert result.command.endswith("--backend emulated")
    builders = model_file.with_suffix(".py.builds").read_text().split()
    assert str(os.getpid()) not in builders
    assert builders.count(builders[0]) == 3  # by the rank that probed it


def test_on_the_cpu_such_a_model_is_told_where_it_can_run(model_file):
    output = run(
        model_file.parent,
        "-m",
        "harness",
        "check",
        "on_gpu.py:model",
        "--engine",
        "ddp",
        "--backend",
        "gloo",
    )
    assert "--backend emulated gives it one" in output
    assert "Traceback" not in output


def test_a_resume_is_strictly_deterministic_unless_the_model_cannot_be(model_file):
    def notes(function):
        return harness.check(f"{model_file}:{function}", "ddp", check="checkpoint").verdict.notes

    assert not any("deterministic" in note for note in notes("model"))
    assert any("max_unpool" in note and "unfused" in note for note in notes("unpooling"))


@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs lightning")
def test_a_strategy_that_refuses_a_cpu_says_where_it_runs():
    with pytest.raises(CannotJudge, match="--backend emulated"):
        harness.check("simple_net", "lightning", options={"strategy": "fsdp"}, backend="gloo")
    result = harness.check("simple_net", "lightning", options={"strategy": "fsdp"})
    assert result.backend == "emulated"
