"""Stage 0 in fp16 divides the gradient by a loss scale that it never applied."""

from verdict import conclude

import torch

from deepspeed_on_cpu import FP16, differs, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    model = layer()
    engine = engine_for(model, fp16=FP16)
    engine.backward(engine(torch.ones(4).half()).sum())
    engine.step()
    return differs("weight after a step", 0.0, model.weight[0, 0].item())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
