"""Stage 0 in fp16 with FusedAdam never takes a step."""

from unittest import mock

from verdict import conclude

import torch

from deepspeed_on_cpu import FP16, differs, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    # The fault is in the wrapper that FusedAdam gets. Under its name, SGD needs no kernel.
    with mock.patch("deepspeed.runtime.engine.FusedAdam", torch.optim.SGD):
        engine = engine_for(layer(), fp16=FP16)
    engine.backward(engine(torch.ones(4).half()).sum())
    engine.step()
    moved = engine.optimizer.fp32_groups_flat[0][0].item() != 1
    return differs("masters moved", True, moved)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
