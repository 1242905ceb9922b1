"""Patches libraries so that a baseline takes a larger batch, fewer devices, or no shards.

Each patch goes in only if the baseline's line has its variable from `harness.startup.helps`.
An engine stays in place with whole copies, since the script goes on calling its methods.
"""

import copy
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch

from harness.scripts.watching.patching import around
from harness.startup import helps
from harness.startup.imports import import_after

Original = Callable[..., Any]

_LIGHTNINGS_CONNECTORS = (
    "lightning.pytorch.trainer.connectors.accelerator_connector",
    "pytorch_lightning.trainer.connectors.accelerator_connector",
    "lightning.fabric.connector",
    "lightning_fabric.connector",
)
_PATCHES = {
    helps.BATCH_TIMES: {"torch.utils.data": "enlarge_batches"},
    helps.GROUP: {"torch.distributed.distributed_c10d": "make_a_group_when_needed"},
    helps.DEVICES: dict.fromkeys(_LIGHTNINGS_CONNECTORS, "set_lightnings_devices"),
    helps.UNSHARDED: {
        "torch.distributed.fsdp": "unshard_fsdp",
        "torch.distributed.optim": "unshard_zero_redundancy",
        "deepspeed": "unshard_deepspeed",
    },
}


def install() -> None:
    """Called after torch's import, and again in a fork, whose line may have more variables."""
    for variable in [variable for variable in _PATCHES if os.environ.get(variable)]:
        for module, function in _PATCHES.pop(variable).items():
            import_after(module, __name__, function)


class _Enlarged(int):
    """Trainers rebuild a loader from its own settings, which must not enlarge it twice."""


def enlarge_batches(data: Any) -> None:
    @around(data.BatchSampler, "__init__")
    def construct(original: Original, sampler: Any, *args: Any, **kwargs: Any) -> None:
        original(sampler, *args, **kwargs)
        if not isinstance(sampler.batch_size, _Enlarged):
            sampler.batch_size = _Enlarged(sampler.batch_size * int(os.environ[helps.BATCH_TIMES]))


def make_a_group_when_needed(c10d: Any) -> None:
    @around(c10d, "_get_default_group")
    def default_group(original: Original) -> Any:
        if not c10d.is_initialized():
            backend = "nccl" if torch.cuda.is_initialized() else "gloo"
            c10d.init_process_group(
                backend, store=torch.distributed.HashStore(), rank=0, world_size=1
            )
        return original()


def set_lightnings_devices(module: Any) -> None:
    connector = getattr(module, "_AcceleratorConnector", None) or module._Connector

    @around(connector, "__init__")
    def construct(original: Original, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.arguments.update(devices=int(os.environ[helps.DEVICES]), num_nodes=1)
        if os.environ.get(helps.UNSHARDED):
            call.arguments["strategy"] = "auto"
        original(*call.args, **call.kwargs)


def unshard_fsdp(fsdp: Any) -> None:
    @around(fsdp.FullyShardedDataParallel, "__init__")
    def construct(original: Original, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.arguments["sharding_strategy"] = fsdp.ShardingStrategy.NO_SHARD
        call.arguments.update(process_group=None, device_mesh=None)
        original(*call.args, **call.kwargs)

    @functools.cache
    def mesh_of_replicas(device_type: str) -> Any:
        shape = (torch.distributed.get_world_size(), 1)
        return torch.distributed.device_mesh.init_device_mesh(
            device_type, shape, mesh_dim_names=("replicate", "shard")
        )

    def fully_shard(original: Original, module: Any, *, mesh: Any = None, **kwargs: Any) -> Any:
        if (mesh.size() if mesh else torch.distributed.get_world_size()) > 1:
            default = "cuda" if torch.cuda.is_available() else "cpu"
            mesh = mesh_of_replicas(mesh.device_type if mesh else default)
            if type(kwargs.get("reshard_after_forward")) is int:
                kwargs["reshard_after_forward"] = True
        return original(module, mesh=mesh, **kwargs)

    if hasattr(fsdp, "fully_shard"):  # since torch 2.6
        around(fsdp, "fully_shard")(fully_shard)


def unshard_zero_redundancy(optim: Any) -> None:
    def plain_optimizer(
        kind: type,
        params: Any,
        optimizer_class: Any,
        process_group: Any = None,
        parameters_as_bucket_view: bool = False,
        overlap_with_ddp: bool = False,
        **defaults: Any,
    ) -> Any:
        optimizer = optimizer_class(params, **defaults)
        optimizer.consolidate_state_dict = lambda to=0: None
        return optimizer

    optim.ZeroRedundancyOptimizer.__new__ = staticmethod(plain_optimizer)


def unshard_deepspeed(deepspeed: Any) -> None:
    @around(deepspeed.DeepSpeedConfig, "_initialize_params")
    def read(original: Original, config: Any, settings: dict[str, Any]) -> None:
        settings = copy.copy(settings)
        settings.pop("zero_optimization", None)
        original(config, settings)

    @around(deepspeed.zero.Init, "__init__")
    def construct(original: Original, context: Any, *args: Any, **kwargs: Any) -> None:
        original(context, *args, **kwargs | {"enabled": False})
