"""In fp32, ZeRO takes a step with an infinite gradient."""

from verdict import conclude

import torch

from deepspeed_on_cpu import differs, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    model = layer()
    engine = engine_for(model, zero_optimization={"stage": 2})
    engine.backward(engine(torch.full((4,), torch.inf, dtype=torch.float32)).sum())
    engine.step()
    return differs("weight after a step to skip", 1.0, model.weight[0, 0].item())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
