"""ZeRO under fp16 autocast clips the gradient before the loss scale is taken out of it."""

from verdict import conclude

import torch

from deepspeed_on_cpu import FP16_AUTOCAST, differs, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    model = layer()
    engine = engine_for(
        model, torch_autocast=FP16_AUTOCAST, zero_optimization={"stage": 2}, gradient_clipping=1.0
    )
    # A gradient whose norm, 0.5, is below the threshold.
    engine.backward(engine(torch.ones(4)).float().sum() / 4)
    engine.step()
    return differs("gradient used", 0.25, 1 - model.weight[0, 0].item())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
