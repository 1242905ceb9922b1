"""Stage 3 fails on a leaf module that is called twice in a forward pass."""

from verdict import conclude, raises

import torch

from deepspeed_on_cpu import engine_for, run


def bug_shows(rank: int) -> bool:
    from deepspeed.utils import set_z3_leaf_module

    leaf = torch.nn.Linear(4, 4)
    set_z3_leaf_module(leaf, True)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), leaf, leaf)
    engine = engine_for(model, zero_optimization={"stage": 3})
    return raises(
        lambda: engine.backward(engine(torch.ones(4)).sum()),
        "AssertionError",
        inside="__reduce_and_partition_ipg_grads",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
