"""From a universal checkpoint, stage 3 counts each step once for every sub-group, and gives all
parameter groups the first one's settings.
"""

from typing import Any

from verdict import conclude

import torch

from deepspeed_on_cpu import (
    LOAD_UNIVERSAL,
    differs,
    engine_for,
    layer,
    run,
    through_universal,
    train_step,
)


def engine_with(**config: Any) -> Any:
    model = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False), layer())
    groups: Any = [{"params": model[0].parameters()}, {"params": model[1].parameters(), "lr": 0.5}]
    optimizer = torch.optim.Adam(groups, lr=0.25)
    return engine_for(model, optimizer, zero_optimization={"stage": 3}, **config)


def bug_shows(rank: int) -> bool:
    saving, loading = engine_with(), engine_with(checkpoint=LOAD_UNIVERSAL)
    train_step(saving)
    through_universal(saving, loading)
    train_step(loading)
    adam = loading.basic_optimizer
    miscounted = differs("steps", 2, next(iter(adam.state.values()))["step"].item())
    return differs("the second group's rate", 0.5, adam.param_groups[1]["lr"]) or miscounted


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
