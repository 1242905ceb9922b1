"""In stage 2, a second backward pass before a step overwrites the first one's gradient."""

from verdict import conclude

import torch

from deepspeed_on_cpu import differs, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    model = layer()
    engine = engine_for(model, zero_optimization={"stage": 2})
    for value in (3.0, 1.0):
        engine.backward(engine(torch.full((4,), value)).sum())
    engine.step()
    return differs("summed gradient", 4.0, 1 - model.weight[0, 0].item())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
