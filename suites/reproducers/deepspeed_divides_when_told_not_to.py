"""With scale_wrt_gas=False, the gradient is divided by the accumulation steps all the same."""

from verdict import conclude

import torch

from deepspeed_on_cpu import differs, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    model = layer()
    engine = engine_for(model, gradient_accumulation_steps=2, zero_optimization={"stage": 1})
    for _ in range(2):
        engine.backward(engine(torch.ones(4)).sum(), scale_wrt_gas=False)
        engine.step()
    return differs("summed gradient", 2.0, 1 - model.weight[0, 0].item())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
