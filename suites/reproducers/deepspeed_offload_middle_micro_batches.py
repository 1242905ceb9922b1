"""With offload, stages 1 and 2 lose all micro-batches but the first and the last."""

from verdict import conclude

import torch

from deepspeed_on_cpu import OFFLOAD, differs, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    model = layer()
    engine = engine_for(model, gradient_accumulation_steps=3, zero_optimization=OFFLOAD)
    for value in (1.0, 4.0, 1.0):
        engine.backward(engine(torch.full((4,), value)).sum())
        engine.step()
    return differs("mean gradient", 2.0, 1 - model.weight[0, 0].item())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
