"""Without warmup_max_lr, WarmupLR gives every parameter group the same rate."""

from verdict import conclude

import torch

from deepspeed_on_cpu import differs, engine_for, run, train_step


def bug_shows(rank: int) -> bool:
    model = torch.nn.Linear(4, 1)
    sgd = torch.optim.SGD([model.weight], lr=1.0)
    sgd.add_param_group({"params": [model.bias], "lr": 0.5})
    schedule = {"type": "WarmupLR", "params": {"warmup_num_steps": 2}}
    engine = engine_for(model, sgd, scheduler=schedule)
    for _ in range(3):
        train_step(engine)
    first, second = engine.get_lr()
    return differs("the second group's rate, as a share of the first's", 0.5, second / first)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
