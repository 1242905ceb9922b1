"""After an evaluation pass, FSDP2's optimizer cannot load a full state dict."""

from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch_ranks import TwoLayers, raises, run


def bug_shows(rank: int, folder: Path) -> bool:
    model: Any = fully_shard(TwoLayers(), mesh=init_device_mesh("cpu", (1,)))
    optimizer = torch.optim.Adam(model.parameters())
    options = state_dict.StateDictOptions(full_state_dict=True)
    weights, moments = state_dict.get_state_dict(model, optimizer, options=options)
    with torch.no_grad():
        model(1.0, [0, 1])
    saved: Any = {"model_state_dict": weights, "optim_state_dict": moments, "options": options}
    return raises("a load", lambda: state_dict.set_state_dict(model, optimizer, **saved))


if __name__ == "__main__":
    run(bug_shows, world_size=1)
