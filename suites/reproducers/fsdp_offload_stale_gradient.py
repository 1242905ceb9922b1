"""With CPU offload, FSDP gives a unit that did not run the gradient of an earlier step."""

from pathlib import Path
from typing import Any
from unittest.mock import Mock

from verdict import conclude

import torch
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from torch_ranks import TwoLayers, run


def bug_shows(rank: int, folder: Path) -> bool:
    if not torch.cuda.is_available():  # there is no pinned memory, and nothing to wait for
        torch.Tensor.pin_memory = lambda self, *_, **__: self  # type: ignore[method-assign]
        vars(torch.cpu).update(current_stream=Mock(), Stream=Mock())
        torch.Tensor.record_stream = Mock()  # type: ignore[method-assign]
    model = fsdp.FullyShardedDataParallel(
        TwoLayers(),
        auto_wrap_policy=ModuleWrapPolicy([torch.nn.Linear]),
        cpu_offload=fsdp.CPUOffload(offload_params=True),
        device_id=torch.device("cpu"),
    )
    for layer in (0, 1):
        model.zero_grad()
        model(1.0, [layer]).backward()
    gradient: Any = next(model.parameters()).grad
    print(f"expected no gradient for the layer that did not run, got {gradient}")
    return gradient is not None and bool(gradient.any())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
