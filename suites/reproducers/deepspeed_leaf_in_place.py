"""Stage 3 fails when the output of a leaf module is changed in place."""

from verdict import conclude, raises

import torch

from deepspeed_on_cpu import engine_for, layer, run


class Doubled(torch.nn.Sequential):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return super().forward(inputs).mul_(2)


def bug_shows(rank: int) -> bool:
    from deepspeed.utils import set_z3_leaf_module

    model = Doubled(torch.nn.Linear(4, 4), layer())
    set_z3_leaf_module(model[1], True)
    engine = engine_for(model, zero_optimization={"stage": 3})
    return raises(lambda: engine(torch.ones(4)), "BackwardHookFunction.* modified inplace")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
