"""Device meshes, made once for each process group: every one costs sockets and threads."""

import functools
import math

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


def device_mesh(device_type: str, shape: dict[str, int], offload: bool = False) -> DeviceMesh:
    """With `offload`, its groups also reduce tensors that lie on the CPU."""
    needs_gloo_too = offload and device_type != "cpu"
    return _mesh(dist.group.WORLD, device_type, tuple(shape.items()), needs_gloo_too)


@functools.cache
def _mesh(
    world: object, device_type: str, shape: tuple[tuple[str, int], ...], needs_gloo_too: bool
) -> DeviceMesh:
    names, sizes = zip(*shape, strict=True)
    if not needs_gloo_too:
        return init_device_mesh(device_type, sizes, mesh_dim_names=names)
    # By hand, since a mesh takes its groups' backend only in recent releases.
    layout, groups = torch.arange(math.prod(sizes)).view(sizes), []
    for dimension, size in enumerate(sizes):
        members = layout.movedim(dimension, -1).reshape(-1, size).tolist()
        groups.append(dist.new_subgroups_by_enumeration(members, backend="cpu:gloo,cuda:nccl")[0])
    own = groups if len(groups) > 1 else groups[0]
    return DeviceMesh.from_group(own, device_type, layout.tolist(), mesh_dim_names=names)
