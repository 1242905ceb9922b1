"""A training script with the switches that practitioners add. It has no fault to turn on.

Without --ranks it is one process with the whole batch. `recipe_draws` knows which switches go
together.
"""

import argparse
import contextlib
import importlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from benchmarks.script_runs import recipe_checkpoints as checkpoints
from benchmarks.script_runs import recipe_models as models
from benchmarks.script_runs import recipe_optimizers as optimizers
from harness.ranks.loopback import stores_on_loopback
from harness.ranks.ports import free_port

ENGINES = ("single", "ddp", "zero", "fsdp", "fsdp2", "deepspeed")
AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
STEPS_IN_AN_EPOCH = 5
LOOKAHEAD_STEPS = 3


def parse(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", choices=models.MODELS, default="gpt")
    add("--inputs", type=int, default=97, help="the size of the vocabulary, or of a sample")
    add("--width", type=int, default=32)
    add("--tied", action="store_true", help="the head shares the embedding's weights")
    add("--dropout", type=float, default=0.0)
    add("--pretrained", type=Path, help="the weights of LoRA's frozen body")
    add("--engine", choices=ENGINES, default="single")
    add("--ranks", type=int, default=1, help="fork so many, which is quicker than a launcher")
    add("--zero-stage", type=int, default=2, help="DeepSpeed's")
    add("--meta", action="store_true", help="make the weights only after FSDP2 has sharded them")
    add("--precision", choices=("fp32", "pure-bf16", *AUTOCAST), default="fp32")
    add("--cast-weights", action="store_true", help="FSDP gathers them in the low precision")
    add("--loss-scale", type=float, default=2.0**16)
    add("--batch", type=int, default=12, help="samples in a step, on all ranks together")
    add("--accumulate", type=int, default=1)
    add("--no-sync", action="store_true", help="reduce only in a step's last backward pass")
    add("--optimizer", choices=optimizers.RATES, default="adamw")
    add("--weight-decay", type=float, default=0.01)
    add("--schedule", choices=optimizers.SCHEDULES, default="constant")
    add("--clip", type=float, default=0.0)
    add("--clip-by-hand", action="store_true")
    add("--constraint", choices=("max-norm", "unit-norm"))
    add("--ema", action="store_true", help="evaluate a moving average of the weights")
    add("--lookahead", action="store_true")
    add("--evaluate-every", type=int, default=0)
    add("--steps", type=int, default=6)
    add("--stop-at", type=int, help="end early, as a job does at its time limit")
    add("--out", type=Path, help="save checkpoints here, and resume from the latest")
    add("--resume", type=Path, help="resume from this checkpoint instead")
    add("--save-every", type=int, default=2)
    add("--keep", type=int, default=0, help="delete all but so many checkpoints")
    add("--safetensors", action="store_true")
    add("--seed", type=int, help="of the weights, which are not seeded without it")
    add("--seed-by-rank", action="store_true")
    add("--data-seed", type=int, default=0)
    return parser.parse_args(words)


def make_model(args: argparse.Namespace, rank: int) -> Any:
    if args.seed is not None:
        torch.manual_seed(args.seed + rank if args.seed_by_rank else args.seed)
    with torch.device("meta" if args.meta else "cpu"):
        model = models.build_model(args)
    if args.precision == "pure-bf16":
        model.to(torch.bfloat16)
    # DDP and DeepSpeed do this themselves.
    may_differ = args.seed is None or args.seed_by_rank
    if args.engine in ("fsdp", "fsdp2") and may_differ and not args.meta:
        for weight in model.parameters():
            dist.broadcast(weight.detach(), src=0)
    return model


def wrap(model: Any, args: argparse.Namespace) -> Any:
    if args.engine in ("ddp", "zero"):
        return nn.parallel.DistributedDataParallel(model)
    if args.engine not in ("fsdp", "fsdp2"):
        return model
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp.wrap import CustomPolicy

    layers = list(getattr(model, "layers", ()))
    dtypes = (AUTOCAST[args.precision], torch.float32) if args.cast_weights else (None, None)
    if args.engine == "fsdp":
        return fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=CustomPolicy(lambda module: module in layers),
            mixed_precision=fsdp.MixedPrecision(*dtypes),
            device_id=torch.device("cpu"),
            use_orig_params=True,
        )
    mesh = init_device_mesh("cpu", (args.ranks,))
    for module in (*layers, model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(*dtypes))
    if args.meta:
        model.to_empty(device="cpu")
        # On CPU each rank fills its shard from its own generator, so equal seeds would repeat it.
        torch.manual_seed((torch.initial_seed() + 1000 * dist.get_rank()) % 2**63)
        for module in model.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
    return model


def start_deepspeed(training: checkpoints.Training, args: argparse.Namespace) -> Any:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a slow, optional build
    buckets = {"reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}
    config = {
        "train_batch_size": args.batch,
        "gradient_accumulation_steps": args.accumulate,
        "gradient_clipping": args.clip,
        "zero_optimization": {"stage": args.zero_stage, **buckets},
        "zero_allow_untested_optimizer": True,
    }
    return deepspeed.initialize(
        model=training.model,
        optimizer=training.optimizer,
        lr_scheduler=training.schedule,
        config=config,
    )[0]


def make_scaler(args: argparse.Namespace) -> Any:
    kind: Any = torch.amp.GradScaler
    if args.engine == "fsdp":
        from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

        kind = ShardedGradScaler
    return kind("cpu", args.loss_scale, enabled=args.precision == "fp16")


def micro_batches(data: TensorDataset, args: argparse.Namespace, rank: int) -> Iterator[Any]:
    sampler: Any = DistributedSampler(data, args.ranks, rank, seed=args.data_seed)
    loader = DataLoader(data, args.batch // args.ranks // args.accumulate, sampler=sampler)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from loader


def compute_loss(model: Any, inputs: Tensor, targets: Tensor, args: argparse.Namespace) -> Tensor:
    if args.precision == "pure-bf16" and inputs.is_floating_point():
        inputs = inputs.bfloat16()
    with torch.autocast("cpu", AUTOCAST.get(args.precision), enabled=args.precision in AUTOCAST):
        outputs = model(inputs)
    return models.loss_of(outputs, targets)


def reducing(model: Any, args: argparse.Namespace, is_last: bool) -> Any:
    if args.no_sync and args.engine == "fsdp2":
        model.set_requires_gradient_sync(is_last)
    elif args.no_sync and not is_last:
        return model.no_sync()
    return contextlib.nullcontext()


def clip(model: Any, args: argparse.Namespace) -> None:
    if args.clip_by_hand:
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        squares: Any = torch.stack([each.float().square().sum() for each in gradients]).sum()
        if args.engine == "fsdp2":
            squares = squares.full_tensor()
        factor = min(1.0, args.clip / (squares.sqrt().item() + 1e-6))
        for gradient in gradients:
            gradient.mul_(factor)
    elif args.engine == "fsdp":
        model.clip_grad_norm_(args.clip)
    else:
        nn.utils.clip_grad_norm_(model.parameters(), args.clip)


def take_step(
    model: Any, training: checkpoints.Training, batches: list[Any], args: argparse.Namespace
) -> None:
    if args.engine == "deepspeed":
        for inputs, targets in batches:
            model.backward(compute_loss(model, inputs, targets, args))
            model.step()
        return
    for number, (inputs, targets) in enumerate(batches, 1):
        with reducing(model, args, is_last=number == len(batches)):
            loss = compute_loss(model, inputs, targets, args) / len(batches)
            training.scaler.scale(loss).backward()
    if args.clip:
        training.scaler.unscale_(training.optimizer)
        clip(model, args)
    training.scaler.step(training.optimizer)
    training.scaler.update()
    training.optimizer.zero_grad()
    training.schedule.step()


def after_step(training: checkpoints.Training, step: int, args: argparse.Namespace) -> None:
    if args.lookahead and step % LOOKAHEAD_STEPS == 0:
        optimizers.move_towards(training.copies["slow"], training.model, 0.5)
        optimizers.assign(training.model, training.copies["slow"])
    if args.constraint:
        optimizers.constrain(training.model, args.constraint)
    if args.ema:
        optimizers.move_towards(training.copies["ema"], training.model, 0.1)


@torch.no_grad()
def evaluate(
    model: Any, training: checkpoints.Training, held_out: list[Tensor], args: argparse.Namespace
) -> float:
    """Every rank reads all of the few samples."""
    if args.ema:
        live = optimizers.copies_of(training.model)
        optimizers.assign(training.model, training.copies["ema"])
    if args.optimizer == "schedule-free":
        training.optimizer.switch(to_average=True)
    model.eval()
    loss = compute_loss(model, held_out[0], held_out[1], args).item()
    model.train()
    if args.engine == "fsdp2":  # the root stays gathered until a backward pass, and none follows
        model.reshard()
    if args.optimizer == "schedule-free":
        training.optimizer.switch(to_average=False)
    if args.ema:
        optimizers.assign(training.model, live)
    return loss


def train(args: argparse.Namespace, rank: int = 0) -> None:
    bare = make_model(args, rank)
    model = wrap(bare, args)
    optimizer = optimizers.build_optimizer(model, args)
    schedule = optimizers.build_schedule(optimizer, args)
    wanted = {"ema": args.ema, "slow": args.lookahead}
    copies = {name: optimizers.copies_of(bare) for name, is_wanted in wanted.items() if is_wanted}
    training = checkpoints.Training(bare, optimizer, schedule, make_scaler(args), copies)
    if args.engine == "deepspeed":
        model = start_deepspeed(training, args)

    done = 0
    saved = checkpoints.checkpoints_in(args.out) if args.out else []
    if args.resume or saved:
        checkpoint = args.resume or saved[-1]
        checkpoints.load(training, checkpoint, args)
        done = checkpoints.step_of(checkpoint)

    samples = STEPS_IN_AN_EPOCH * args.batch
    data = models.make_data(args, samples + 4)
    held_out = [tensor[samples:] for tensor in data]
    stream = micro_batches(TensorDataset(*(tensor[:samples] for tensor in data)), args, rank)
    stream = itertools.islice(stream, done * args.accumulate, None)
    last = args.stop_at or args.steps
    for step in range(done + 1, last + 1):
        take_step(model, training, list(itertools.islice(stream, args.accumulate)), args)
        after_step(training, step, args)
        if step == args.steps or (args.evaluate_every and step % args.evaluate_every == 0):
            loss = evaluate(model, training, held_out, args)
            if rank == 0:
                print(f"step {step}: held-out loss {loss:.6f}", flush=True)
        if args.out and (step % args.save_every == 0 or step == last):
            checkpoints.save(training, step, args)


def _as_a_rank(rank: int, args: argparse.Namespace, port: int) -> None:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": args.ranks, "LOCAL_SIZE": args.ranks}
    os.environ.update({name: str(value) for name, value in place.items()})
    if args.seed is None:  # a launcher's ranks would not share their parent's generator
        torch.seed()
    with stores_on_loopback():
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", None, args.ranks, rank)
        train(args, rank)
        dist.barrier()
        dist.destroy_process_group()


def main(args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    if args.engine == "single":
        return train(args)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # What is slow to import is imported once, before the ranks are forked.
    importlib.import_module("torch._dynamo")
    if args.engine == "deepspeed":
        importlib.import_module("deepspeed")
    torch.multiprocessing.start_processes(
        _as_a_rank, (args, free_port()), args.ranks, start_method="fork"
    )


if __name__ == "__main__":
    main(parse())
