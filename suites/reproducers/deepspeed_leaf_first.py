"""Stage 3 fails on a leaf module whose input needs no gradient."""

from verdict import conclude, raises

import torch

from deepspeed_on_cpu import engine_for, layer, run


def bug_shows(rank: int) -> bool:
    from deepspeed.utils import set_z3_leaf_module

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), layer())
    set_z3_leaf_module(model[0], True)
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    engine = engine_for(model, zero_optimization=zero)
    return raises(
        lambda: engine.backward(engine(torch.ones(4)).sum()),
        "Cannot reduce scatter gradients whose size|size of tensor a .0. must match",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
