"""The 2x2 mesh in each library, built once for each warm rank, and layouts in its terms."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Placement, Replicate, Shard

from harness.engines.standins import colossalai_accelerator
from suites.layouts import MESH_SHAPE, mesh_axes
from suites.requirements import engine_preload

if TYPE_CHECKING:
    from harness import DistEnv

on_colossalai_mesh = pytest.mark.dist(
    world_size=4, pool="colossalai-layouts", preload=engine_preload("colossalai-zero")
)
# Ranks of their own: these tests run without ColossalAI installed, and without its stand-ins.
on_torch_mesh = pytest.mark.dist(world_size=4, pool="torch-layouts", preload=engine_preload("ddp"))


@cache
def torch_mesh(device: torch.device, shape: tuple[int, ...] = MESH_SHAPE) -> DeviceMesh:
    return init_device_mesh(device.type, shape, mesh_dim_names=tuple(map(str, range(len(shape)))))


def torch_placements(layout: str) -> list[Placement]:
    placements: list[Placement] = [Replicate()] * len(MESH_SHAPE)
    for dimension, axes in enumerate(mesh_axes(layout)):
        for axis in axes:
            placements[axis] = Shard(dimension)
    return placements


def colossalai_mesh(dist_env: DistEnv) -> Any:
    """The mesh, with ColossalAI ready to run and no earlier test's conversions in its cache."""
    from colossalai.tensor.d_tensor.api import clear_layout_converter

    colossalai_accelerator.install(dist_env.device)
    clear_layout_converter()
    return _build_colossalai_mesh(dist_env.backend)


@cache
def _build_colossalai_mesh(backend: str) -> Any:
    from colossalai.device.device_mesh import DeviceMesh

    device = "cuda" if backend == "nccl" else "cpu"  # it serves only to pick the backend
    return DeviceMesh(torch.arange(4), MESH_SHAPE, init_process_group=True, device=device)


def colossalai_spec(layout: str) -> Any:
    from colossalai.tensor.d_tensor import ShardingSpec

    axes_by_dimension = mesh_axes(layout)
    split = {dimension: axes for dimension, axes in enumerate(axes_by_dimension) if axes}
    return ShardingSpec(len(axes_by_dimension), split)


def skip_without_collective(name: str, dist_env: DistEnv) -> None:
    """Older releases of gloo lack `all_to_all` and `reduce_scatter`, which ColossalAI calls."""
    if not _has_collective(name, dist_env.device):
        pytest.skip(f"{dist_env.backend} in torch {torch.__version__} has no {name}")


@cache
def _has_collective(name: str, device: torch.device) -> bool:
    inputs, outputs = (list(side) for side in torch.zeros(2, 4, 1, device=device))
    try:
        getattr(dist, name)(outputs if name == "all_to_all" else outputs[0], inputs)
    except RuntimeError as error:
        if "does not support" in str(error):
            return False
        raise
    return True
