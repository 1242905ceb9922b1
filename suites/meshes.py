"""The 2x2 mesh in each library, built once for each warm rank, and layouts in its terms."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from harness.engines.colossalai.standins import cpu_device
from harness.engines.standins import gloo_lists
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

    cpu_device.install_accelerator(dist_env.device)
    gloo_lists.install(dist_env.device)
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


def redistributed(tensor: DTensor, layout: str) -> DTensor:
    """Leaves out a conversion that torch crashes on: end the test with `xfail_if_left_out`."""
    placements = torch_placements(layout)
    if _crashes_on(tensor, placements):
        return tensor
    return tensor.redistribute(tensor.device_mesh, placements)


def xfail_if_left_out(tensor: DTensor, layouts: Iterable[str]) -> None:
    if any(_crashes_on(tensor, torch_placements(layout)) for layout in layouts):
        pytest.xfail(
            "DTensor cannot differentiate a conversion to the same layout, and all else agrees; "
            "see suites/reproducers/dtensor_same_layout_backward.py"
        )


def _crashes_on(tensor: DTensor, placements: list[Placement]) -> bool:
    """As torch 2.5.1 does, in the backward pass of a conversion that changes nothing."""
    if list(tensor.placements) != placements:
        return False
    probe: Any = tensor.detach().requires_grad_()
    try:
        probe.redistribute(tensor.device_mesh, placements).to_local().sum().backward()
    except AssertionError as error:
        if "redistribute failed" in str(error):
            return True
        raise
    return False
