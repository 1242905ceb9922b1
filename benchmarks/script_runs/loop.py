"""A hand-written training loop under any layout, which is right unless it is given a --fault."""

import argparse
import contextlib
import importlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from benchmarks.script_runs import loop_layouts, loop_models
from harness.ranks.loopback import stores_on_loopback
from harness.ranks.ports import free_port

FAULTS = (
    *("undivided", "same_samples", "no_set_epoch", "sampler_seeds", "never_cleared"),
    *("cleared_early", "fast_schedule", "early_optimizer", "lost_state", "lost_weights"),
    *("no_decay", "shard_clip", "lost_buffer"),
)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--layout", choices=loop_layouts.LAYOUTS, default="plain")
    add("--model", choices=loop_models.MODELS, default="mlp")
    add("--optimizer", choices=loop_models.OPTIMIZERS, default="adamw")
    add("--precision", choices=loop_layouts.DTYPES, default="fp32")
    add("--fault", choices=FAULTS)
    add("--batch", type=int, default=8, help="samples in a step, on all ranks together")
    add("--samples", type=int, default=24)
    add("--accumulate", type=int, default=1)
    add("--steps", type=int, default=5)
    add("--clip", type=float, default=0.0)
    add("--seed", type=int, default=0)
    add("--ranks", type=int, help="fork so many, which is quicker than a launcher")
    add("--workers", type=int, default=0)
    add("--save", metavar="FOLDER")
    add("--resume", metavar="FOLDER")
    for flag in ("--shuffle", "--compile", "--meta"):
        add(flag, action="store_true")
    return parser.parse_args()


def batches(args: argparse.Namespace, data: TensorDataset, rank: int, ranks: int) -> Iterator[Any]:
    size = args.batch // args.accumulate // ranks
    seed = args.seed + rank * (args.fault == "sampler_seeds")
    own = 0 if args.fault == "same_samples" else rank
    sampler: Any = DistributedSampler(data, ranks, own, shuffle=True, seed=seed)
    loader = DataLoader(data, size, sampler=sampler, num_workers=args.workers)
    if args.shuffle and ranks == 1:  # in another order than the sampler's
        loader = DataLoader(data, size, shuffle=True, num_workers=args.workers)
    for epoch in range(1000):
        sampler.set_epoch(epoch * (args.fault != "no_set_epoch"))
        yield from loader


def train(args: argparse.Namespace, meeting: str | None = None) -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        place = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", meeting, None, *place)
    torch.manual_seed(args.seed)
    kind = loop_models.MODELS[args.model]
    data = kind.data(args.samples)
    with torch.device("meta") if args.meta else contextlib.nullcontext():
        model = kind()
    training = loop_layouts.LAYOUTS[args.layout](model, args, device)
    first = training.load(args.resume) if args.resume else 0
    stream = batches(args, data, *training.data_rank)
    for _ in range(first * args.accumulate):
        next(stream)
    for step in range(first, args.steps):
        pace = training.data_rank[1] if args.fault == "fast_schedule" else 1
        training.set_rate(0.02 * min(step * pace / 2, 0.9 ** (step * pace)))
        for micro_batch in range(args.accumulate):
            inputs, targets = (tensor.to(device) for tensor in next(stream))
            if args.fault == "cleared_early":
                training.clear()
            outputs = training.forward(inputs).float()
            loss = nn.functional.cross_entropy(outputs.flatten(0, -2), targets.flatten())
            loss = loss * args.accumulate if args.fault == "undivided" else loss
            training.backward(loss, is_last=micro_batch == args.accumulate - 1)
        training.step()
        if args.fault != "never_cleared":
            training.clear()
    if args.save:
        training.save(args.save, args.steps)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def _as_a_rank(rank: int, args: argparse.Namespace, port: int) -> None:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": args.ranks, "LOCAL_SIZE": args.ranks}
    os.environ.update({name: str(value) for name, value in place.items()})
    with stores_on_loopback():
        train(args, f"tcp://127.0.0.1:{port}")


def main(args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    if not args.ranks:
        return train(args)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    for module in ("torch._dynamo", *loop_layouts.imports_of(args.layout)):
        importlib.import_module(module)
    torch.multiprocessing.start_processes(
        _as_a_rank, (args, free_port()), args.ranks, start_method="fork"
    )


if __name__ == "__main__":
    main(parse())
