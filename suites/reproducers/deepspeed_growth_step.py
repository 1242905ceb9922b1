"""In fp16, the step that grows the loss scale uses half the gradient."""

from verdict import conclude

import torch

from deepspeed_on_cpu import FP16, differs, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    model = layer()
    engine = engine_for(model, fp16=FP16 | {"loss_scale_window": 1}, zero_optimization={"stage": 2})
    for _ in range(2):
        engine.backward(engine(torch.ones(4).half()).sum())
        engine.step()
    return differs("weight after two steps", -1.0, model.weight[0, 0].item())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
