"""After an evaluation pass, FSDP2's optimizer cannot load a full state dict."""

from pathlib import Path
from typing import Any

from verdict import conclude, raises

import torch
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from torch_ranks import TwoLayers, run


def bug_shows(rank: int, folder: Path) -> bool:
    model: Any = fully_shard(TwoLayers(), mesh=init_device_mesh("cpu", (1,)))
    optimizer = torch.optim.Adam(model.parameters())
    options = state_dict.StateDictOptions(full_state_dict=True)
    weights, moments = state_dict.get_state_dict(model, optimizer, options=options)
    with torch.no_grad():
        model(1.0, [0, 1])
    saved: Any = {"model_state_dict": weights, "optim_state_dict": moments, "options": options}
    return raises(
        lambda: state_dict.set_state_dict(model, optimizer, **saved),
        "KeyError",
        inside="_split_optim_state_dict",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
