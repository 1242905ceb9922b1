"""ModelParallelStrategy: FSDP2, with or without tensor parallelism."""

import functools
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from harness.case import Case, Options
from harness.engines.checkpoint_files import read_file_or_shards
from harness.engines.lightning.drivers.setup import StrategySetup, launch, precision_flag, recipe_of
from harness.engines.protocol import Checkpoint, Job
from harness.engines.recipe import Placement
from harness.engines.standins.gloo_support import why_no_average
from harness.engines.torch.drivers import fsdp2_sharding, fsdp2_support
from harness.engines.torch.drivers.distributed_checkpoint import read_shards
from harness.engines.torch.standins import fsdp2_streams
from harness.engines.wrap_units import blocks
from harness.ranks import DistEnv


def _parallelize(model: nn.Module, mesh: Any) -> nn.Module:
    if mesh["tensor_parallel"].size() > 1:
        fsdp2_sharding.parallelize_layers(model, mesh["tensor_parallel"], "colwise")
    for module in (*blocks(model), model):
        fsdp2_sharding.fsdp2_api().fully_shard(module, mesh=mesh["data_parallel"])
    return model


@functools.cache
def _model_parallel_fabric(
    world: object, env: DistEnv, split: int, precision: str, sharded: bool
) -> Any:
    """One for each process group and setting, since every launch makes the groups of a mesh."""
    from lightning.fabric.strategies import ModelParallelStrategy

    strategy = ModelParallelStrategy(
        _parallelize,
        data_parallel_size=env.world_size // split,
        tensor_parallel_size=split,
        save_distributed_checkpoint=sharded,
    )
    return launch(env, strategy, precision=precision)


class ModelParallelSetup(StrategySetup):
    @staticmethod
    def unsupported(case: Case, options: Options) -> str | None:
        split = int(options["tensor_parallel_size"])
        if split > 1 and (reason := fsdp2_support.why_no_tensor_parallelism(case, "colwise")):
            return reason
        averages = case.most_ranks > split and recipe_of(case, options).reduction != torch.float16
        return why_no_average("FSDP2") if averages else None

    def __init__(self, job: Job, options: Options) -> None:
        super().__init__(job, options)
        fsdp2_streams.install(job.env.device)
        self.recipe = recipe_of(job.case, options)
        split, flag = int(options["tensor_parallel_size"]), precision_flag(job.case, options)
        sharded = job.case.checkpoint_form != "full"
        self.fabric = _model_parallel_fabric(dist.group.WORLD, job.env, split, flag, sharded)
        sampler = self.fabric.strategy.distributed_sampler_kwargs
        self.placement = Placement(sampler["rank"], sampler["num_replicas"])

    def read_checkpoint(self, path: Path) -> Checkpoint:
        saved = read_shards(path) if path.is_dir() else read_file_or_shards(path)
        return Checkpoint(saved["model"], saved["optimizer"].get("state", {}))
