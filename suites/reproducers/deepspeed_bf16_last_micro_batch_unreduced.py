"""BF16_Optimizer adds the last micro-batch's gradient only after the ranks have reduced."""

from verdict import conclude

import torch

from deepspeed_on_cpu import differs, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    model = layer()
    engine = engine_for(
        model,
        bf16={"enabled": True},
        data_types={"grad_accum_dtype": "fp32"},
        zero_optimization={"stage": 1},
    )
    engine.backward(engine(torch.full((4,), 1.0 + 2 * rank).bfloat16()).sum())
    engine.step()
    return differs("mean gradient", 2.0, 1 - model.weight[0, 0].item())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
