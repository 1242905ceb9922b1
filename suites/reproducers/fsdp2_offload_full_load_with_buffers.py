"""Under FSDP2's CPU offload, a model with buffers cannot load a full state dict. Needs a GPU."""

from pathlib import Path

from verdict import conclude, raises

import torch
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from torch_ranks import run


def bug_shows(rank: int, folder: Path) -> bool:
    model = torch.nn.BatchNorm1d(2)
    saved = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    fully_shard(model, mesh=init_device_mesh("cuda", (1,)), offload_policy=CPUOffloadPolicy())
    options = state_dict.StateDictOptions(full_state_dict=True)
    return raises(
        lambda: state_dict.set_model_state_dict(model, saved, options=options),
        "Multiple devices found",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
