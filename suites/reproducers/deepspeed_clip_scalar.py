"""Stage 0 in fp32 cannot clip the gradient of a parameter that has no dimensions."""

import torch
from deepspeed_on_cpu import engine_for, raises, run


def bug_shows(rank: int) -> bool:
    model = torch.nn.PReLU()
    model.weight = torch.nn.Parameter(torch.tensor(0.25))
    engine = engine_for(model, gradient_clipping=1.0)
    engine.backward(engine(-torch.ones(4)).sum())
    return raises(engine.step, RuntimeError, "broadcast shape")


if __name__ == "__main__":
    run(bug_shows, world_size=1)
