"""Stage 0 in fp32 cannot clip the gradient of a parameter that has no dimensions."""

from verdict import conclude, raises

import torch

from deepspeed_on_cpu import engine_for, run


def bug_shows(rank: int) -> bool:
    model = torch.nn.PReLU()
    model.weight = torch.nn.Parameter(torch.tensor(0.25))
    engine = engine_for(model, gradient_clipping=1.0)
    engine.backward(engine(-torch.ones(4)).sum())
    return raises(engine.step, "doesn't match the broadcast shape", inside="clip_grad_norm_")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
