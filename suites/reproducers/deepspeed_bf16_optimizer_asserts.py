"""BF16_Optimizer fails an assertion on an infinite gradient."""

from verdict import conclude, raises

import torch

from deepspeed_on_cpu import engine_for, layer, run


def bug_shows(rank: int) -> bool:
    engine = engine_for(
        layer(),
        bf16={"enabled": True},
        data_types={"grad_accum_dtype": "fp32"},
        zero_optimization={"stage": 1},
    )
    engine.backward(engine(torch.full((4,), torch.inf).bfloat16()).sum())
    return raises(engine.step, "^AssertionError: $", inside="step")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
