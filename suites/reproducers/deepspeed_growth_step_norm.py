"""In fp16, stage 3 reports half the gradient norm on the step that grows the loss scale."""

from verdict import conclude

import torch

from deepspeed_on_cpu import FP16, differs, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    growing = FP16 | {"loss_scale_window": 1}
    engine = engine_for(layer(), fp16=growing, zero_optimization={"stage": 3})
    for _ in range(2):
        engine.backward(engine(torch.ones(4).half()).sum())
        engine.step()
    return differs("norm of four ones", 2.0, float(engine.get_global_grad_norm()))


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
