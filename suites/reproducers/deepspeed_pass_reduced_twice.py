"""Stage 1 reduces a backward pass twice if no forward pass of the engine follows it."""

from verdict import conclude

import torch

from deepspeed_on_cpu import FP16, differs, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    model = layer()
    types = {"grad_accum_dtype": "fp32"}
    zero = {"stage": 1, "contiguous_gradients": False}
    engine = engine_for(model, fp16=FP16, data_types=types, zero_optimization=zero)
    for loss in [engine(torch.full((4,), 1.0 + 2 * rank).half()).sum() for _ in range(2)]:
        engine.backward(loss)
    engine.step()
    if (gradient := 1 - model.weight[0, 0].item()) < 3.9:
        raise RuntimeError(f"a gradient of {gradient:g}: a pass is lost, which is another bug")
    return differs("twice the mean of 1 and 3", 4.0, gradient)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
