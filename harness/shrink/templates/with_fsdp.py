"""Trains under either of torch's FSDPs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import CustomPolicy

from harness.shrink.templates.trial import DTYPES, make_optimizer


def run_steps(model: Any, loss_of: Any, steps: Any, case: Any, no_sync: Any, clip: Any) -> None:
    optimizer = make_optimizer(model.parameters(), case)
    for batches in steps:
        for number, batch in enumerate(batches, 1):
            with no_sync() if case.no_sync and number < len(batches) else contextlib.nullcontext():
                (loss_of(model, batch) / len(batches)).backward()
        if case.clip:
            clip(case.clip)
        optimizer.step()
        optimizer.zero_grad()


def train_fsdp(model: Any, loss_of: Any, steps: Any, case: Any) -> dict[str, Any]:
    device, dtype = next(model.parameters()).device, DTYPES[case.precision]
    units = {model.get_submodule(path) for path in case.units}
    sharded = fsdp.FullyShardedDataParallel(
        model,
        sharding_strategy=fsdp.ShardingStrategy[case.strategy],
        device_mesh=init_device_mesh(
            device.type, (*case.mesh.values(),), mesh_dim_names=(*case.mesh,)
        ),
        auto_wrap_policy=CustomPolicy(units.__contains__),
        mixed_precision=None
        if dtype == torch.float32
        else fsdp.MixedPrecision(dtype, dtype, dtype),
        cpu_offload=fsdp.CPUOffload(case.offload),
        device_id=device,
        **case.arguments,
    )
    run_steps(sharded, loss_of, steps, case, sharded.no_sync, sharded.clip_grad_norm_)
    with fsdp.FullyShardedDataParallel.summon_full_params(sharded):
        return {name: weight.detach().clone() for name, weight in sharded.named_parameters()}


def train_fsdp2(model: Any, loss_of: Any, steps: Any, case: Any) -> dict[str, Any]:
    device = next(model.parameters()).device
    mesh = init_device_mesh(device.type, (*case.mesh.values(),), mesh_dim_names=(*case.mesh,))
    policy = fsdp.MixedPrecisionPolicy(DTYPES[case.precision])
    for unit in (*map(model.get_submodule, reversed(case.units)), model):
        sharded: Any = fsdp.fully_shard(unit, mesh=mesh, mp_policy=policy, **case.arguments)
        for method, value in case.calls.items():
            getattr(sharded, method)(value)

    @contextlib.contextmanager
    def no_sync() -> Iterator[None]:
        getattr(model, case.holds_back)(False)
        yield
        getattr(model, case.holds_back)(True)

    def clip(limit: float) -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), limit)

    run_steps(model, loss_of, steps, case, no_sync, clip)
    return {name: weight.detach().full_tensor() for name, weight in model.named_parameters()}
