"""ZeRO under fp16 autocast updates the loss scale after each parameter group, within a step."""

from verdict import conclude

import torch

from deepspeed_on_cpu import FP16_AUTOCAST, differs, engine_for, run


def bug_shows(rank: int) -> bool:
    model = torch.nn.Linear(4, 1)
    torch.nn.init.ones_(model.bias)
    optimizer = torch.optim.SGD([{"params": [p]} for p in model.parameters()], lr=1.0)
    engine = engine_for(
        model, optimizer, torch_autocast=FP16_AUTOCAST, zero_optimization={"stage": 2}
    )
    engine.optimizer.torch_autocast_gradscaler.set_growth_interval(1)
    engine.backward(engine(torch.ones(4)).float().sum() / 4)
    engine.step()
    return differs("second group's gradient", 0.25, 1 - model.bias.item())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
