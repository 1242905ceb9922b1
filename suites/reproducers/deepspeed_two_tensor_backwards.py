"""ZeRO cannot take two calls of Tensor.backward with no forward pass between them."""

from verdict import conclude, raises

import torch

from deepspeed_on_cpu import engine_for, layer, run


def bug_shows(rank: int) -> bool:
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), layer())
    engine = engine_for(model, gradient_accumulation_steps=2, zero_optimization={"stage": 2})

    def step() -> None:
        for loss in [engine(torch.ones(4)).sum() for _ in range(2)]:
            engine.scale(loss).backward()
            engine.step()

    return raises(step, "KeyError: 0$", inside="scaled_global_norm")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
