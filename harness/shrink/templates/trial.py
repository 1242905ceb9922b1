"""Trains on some ranks and in one process, and compares the weights."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# As a share of how far the weights move. Rounding stays well below it.
TOLERANCE = {"fp32": 0.001, "fp16": 0.03, "bf16": 0.1}


def make_optimizer(parameters: Any, case: Any) -> torch.optim.Optimizer:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if case.optimizer == "sgd":
        return torch.optim.SGD(trained, lr=0.5)
    # With the usual eps, Adam would hide a gradient's scale and enlarge its rounding.
    adam = torch.optim.AdamW if case.optimizer == "adamw" else torch.optim.Adam
    return adam(trained, lr=0.5, eps=1.0, weight_decay=0.0)


def micro_batches(loader: Any, case: Any, step: int, rank: int, like: Any) -> list[Any]:
    first = (step * case.world_size + rank) * case.accumulate
    batches = list(zip(range(first + case.accumulate), loader, strict=False))[first:]
    return [
        (data.to(like) if data.is_floating_point() else data.to(like.device), label.to(like.device))
        for _, (data, label) in batches
    ]


def train_plainly(components: Any, case: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights before and after."""
    build, loader, _, _, criterion = components()
    replicas = []
    for _ in range(case.world_size):  # each has buffers of its own
        torch.manual_seed(0)
        replicas.append(build().double())
    named = [dict(replica.named_parameters()) for replica in replicas]
    before = {name: weight.detach().clone() for name, weight in named[0].items()}
    optimizer, like = make_optimizer(named[0].values(), case), torch.zeros((), dtype=torch.float64)
    for step in range(case.steps):
        for rank, replica in enumerate(replicas):
            for data, label in micro_batches(loader, case, step, rank, like):
                loss = criterion(torch.func.functional_call(replica, named[0], data), label)
                (loss / case.world_size / case.accumulate).backward()
        if case.clip:
            torch.nn.utils.clip_grad_norm_(named[0].values(), case.clip)
        optimizer.step()
        optimizer.zero_grad()
    return before, named[0]


def on_rank(rank: int, folder: str, train: Any, components: Any, case: Any) -> None:
    device = torch.device(f"cuda:{rank}" if torch.cuda.device_count() >= case.world_size else "cpu")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(case.world_size))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, f"file://{folder}/store", rank=rank, world_size=case.world_size
    )
    build, loader, _, _, criterion = components()
    torch.manual_seed(0)
    model = (build(checkpoint=True) if case.recompute else build()).to(device)
    like = torch.zeros((), dtype=DTYPES[case.precision], device=device)
    steps = [micro_batches(loader, case, step, rank, like) for step in range(case.steps)]
    got = train(model, lambda net, batch: criterion(net(batch[0]).float(), batch[1]), steps, case)

    before, expected = train_plainly(components, case)
    moved = sum((expected[name] - before[name]).square().sum() for name in before) ** 0.5
    error = sum((got[name].cpu() - expected[name]).square().sum() for name in before) ** 0.5
    print(
        f"rank {rank}: expected the weights of one process, within {TOLERANCE[case.precision]:.1%} "
        f"of how far they moved; got weights that are off by {error / moved:.2%}"
    )
    if not error <= TOLERANCE[case.precision] * moved:
        Path(folder, "bug").touch()
    dist.barrier()
    dist.destroy_process_group()


def main(train: Any, components: Any, case: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(on_rank, (folder, train, components, case), case.world_size)
        except Exception as error:
            print(f"cannot tell: {error}", file=sys.stderr)
            sys.exit(125)
        sys.exit(int(Path(folder, "bug").exists()))
