"""A loss that does not come from the engine's output is not divided by the micro-batches."""

from verdict import conclude

import torch

from deepspeed_on_cpu import differs, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    model = layer()
    engine = engine_for(model, gradient_accumulation_steps=2, zero_optimization={"stage": 1})
    for _ in range(2):
        engine.backward(engine.module(torch.ones(4)).sum())
        engine.step()
    return differs("mean gradient", 1.0, 1 - model.weight[0, 0].item())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
