"""In stage 3, of two backward passes with no forward pass between, the first is lost."""

from verdict import conclude

import torch

from deepspeed_on_cpu import differs, engine_for, layer, run, whole


def bug_shows(rank: int) -> bool:
    model = layer()
    engine = engine_for(model, gradient_accumulation_steps=2, zero_optimization={"stage": 3})
    for loss in [engine(torch.full((4,), value)).sum() for value in (3.0, 1.0)]:
        engine.backward(loss)
        engine.step()
    return differs("mean gradient", 2.0, 1 - whole(model.weight))


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
