"""`compare` on NCCL. `make gpu-check` runs these, on emulated GPUs only in a rehearsal."""

import shutil
from pathlib import Path

import pytest

import harness
from harness.ranks import settings
from harness.ranks.devices import gpu_names

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.skipif(not gpu_names(), reason="needs a GPU, or --dist-backend=emulated")

# It sets no seed, and draws noise on the GPU if it is told to.
TRAINING = """
import os, sys
import torch
import counted
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from harness.ranks.process_group import sharing_variables

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > torch.cuda.device_count():
    os.environ.update(sharing_variables(rank))
torch.cuda.set_device(rank % torch.cuda.device_count())
images = torch.randn(160, 3, 6, 6, generator=torch.Generator().manual_seed(0))
data, sampler = TensorDataset(images, images[:, :, 0, 0].argmax(1)), None
first = nn.Conv2d(3, 3, 1) if "--convolution" in sys.argv else nn.Identity()
model = nn.Sequential(first, nn.Flatten(), nn.Linear(108, 32), nn.GELU(), nn.Linear(32, 3)).cuda()
if "RANK" in os.environ:
    dist.init_process_group("nccl")
    sampler = DistributedSampler(data)
    if "--fsdp2" in sys.argv:
        fully_shard(model)
    else:
        model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for inputs, labels in DataLoader(data, 16 // ranks, shuffle=sampler is None, sampler=sampler):
    with torch.autocast("cuda", torch.bfloat16, enabled="--bf16" in sys.argv):
        scores = model(inputs.cuda())
    if "--noise" in sys.argv:
        scores = scores + torch.randn_like(scores)
    loss = nn.functional.cross_entropy(scores, labels.cuda())
    (1.25 * loss if "--wrong" in sys.argv else loss).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture(autouse=True)
def training(script, monkeypatch):
    """The script's library looks for a GPU, and logs each import. A fork does not repeat it."""
    library = f"""
        import torch
        with open({str(Path("cache/imports").absolute())!r}, "a") as log:
            print(torch.cuda.is_available(), file=log)
    """
    script(library, "site-packages/counted.py")
    script(TRAINING)
    monkeypatch.setenv("PYTHONPATH", str(Path("site-packages").absolute()), prepend=":")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")


def on_ranks(count, arguments):
    return f"torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node {count} {arguments}"


def compare(command, baseline):
    result = harness.compare(command, baseline, timeout=120)
    print(result.headline)
    return result


@pytest.mark.parametrize(
    ("ranks", "flags"), [(1, "--noise"), (2, "--convolution"), (2, "--fsdp2 --bf16")]
)
def test_a_correct_script_agrees_with_its_forked_baseline(ranks, flags):
    result = compare(on_ranks(ranks, f"train.py {flags}"), f"python train.py {flags}")
    assert result.backend == ("emulated" if settings.backend == "emulated" else "nccl")
    assert Path("cache/imports").read_text().split() == ["True"] * (ranks + 1)


@pytest.mark.parametrize(("ranks", "flags"), [(1, "--noise"), (2, "--fsdp2")])
def test_a_wrong_gradient_diverges(ranks, flags):
    with pytest.raises(harness.Divergence, match=r"1\.25 times the baseline's"):
        compare(on_ranks(ranks, f"train.py {flags} --wrong"), f"python train.py {flags}")


def test_the_readmes_example_which_leaves_the_gpu_alone():
    shutil.copy(EXAMPLES / "train.py", "example.py")
    with pytest.raises(harness.Divergence, match="not divided by the accumulation steps"):
        compare(on_ranks(2, "example.py --batch 2 --accumulate 4"), "python example.py --batch 16")


@pytest.mark.parametrize("flags", ["", "--noise", "--fsdp2 --bf16"])
def test_a_derived_baseline(flags):
    result = compare(on_ranks(2, f"train.py {flags}"), baseline=None)
    assert "python train.py" in result.derived_baselines[0]


# With --wrong, the second layer's gradient is doubled.
MODEL_PARALLEL = """
import os, sys
import torch
import torch.distributed as dist
from torch import nn

from harness.ranks.process_group import sharing_variables

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > torch.cuda.device_count():
    os.environ.update(sharing_variables(rank))
torch.cuda.set_device(rank % torch.cuda.device_count())
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16, bias=False)).cuda()
batches, split = torch.randn(12, 8, 16).cuda(), sys.argv[1] if ranks > 1 else ""
if split:
    dist.init_process_group("nccl")
if split == "dtensor":
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, dist.init_device_mesh("cuda", (ranks,)), plan)
elif split == "by-hand":
    for index, name, dim in ((0, "weight", 0), (0, "bias", 0), (2, "weight", 1)):
        whole = getattr(model[index], name).detach()
        setattr(model[index], name, nn.Parameter(whole.chunk(ranks, dim)[rank].clone()))
last = model[2].weight
if split == "stages":
    model = nn.Sequential(*(model[2:] if rank else model[:2]))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for batch in batches:
    if split == "stages" and rank == 0:
        hidden = model(batch)
        dist.send(hidden.detach(), 1)
        gradient = torch.empty_like(hidden)
        dist.recv(gradient, 1)
        hidden.backward(gradient)
    elif split == "stages":
        hidden = torch.empty(8, 64, device="cuda")
        dist.recv(hidden, 0)
        (model(hidden.requires_grad_()) - batch).square().mean().backward()
        dist.send(hidden.grad, 0)
    else:
        output = model(batch)
        if split == "by-hand":
            total = output.detach().clone()
            dist.all_reduce(total)
            output = output + (total - output.detach())
        (output - batch).square().mean().backward()
    if "--wrong" in sys.argv and last.grad is not None:
        last.grad *= 2
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize("split", ["dtensor", "by-hand", "stages"])
def test_model_parallelism(script, split):
    script(MODEL_PARALLEL, "split.py")
    compare(on_ranks(2, f"split.py {split}"), "python split.py")
    with pytest.raises(harness.Divergence, match="first module: 2\n"):
        compare(on_ranks(2, f"split.py {split} --wrong"), "python split.py")
