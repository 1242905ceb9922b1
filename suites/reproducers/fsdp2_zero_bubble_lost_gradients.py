"""A zero-bubble schedule gives no gradient to weights that FSDP2 reshards after forward."""

from pathlib import Path

from verdict import conclude

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble

from torch_ranks import run


def bug_shows(rank: int, folder: Path) -> bool:
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "shard"))
    layer = torch.nn.Linear(2, 2, bias=False)
    fully_shard(layer, mesh=mesh["shard"], reshard_after_forward=True)
    stage = PipelineStage(layer, rank, 2, torch.device("cpu"), group=mesh.get_group("pp"))
    schedule = ScheduleInterleavedZeroBubble([stage], 2, loss_fn=torch.nn.functional.mse_loss)
    if rank == 0:
        schedule.step(torch.ones(2, 2))
    else:
        schedule.step(target=torch.ones(2, 2))
    lost = layer.weight.grad is None
    print(f"stage {rank}: expected a gradient, got {'none' if lost else 'one'}")
    return lost


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
