"""In stage 1, a rank looks for an overflow in its own partition alone, and the others hang."""

from verdict import conclude

import torch

from deepspeed_on_cpu import FP16, engine_for, layer, run
from launching import hangs


def bug_shows(rank: int) -> bool:
    engine = engine_for(layer(), fp16=FP16, zero_optimization={"stage": 1})
    engine.backward(engine(torch.tensor([torch.inf, 1, 1, 1]).half()).sum())
    return hangs(engine.step, inside="get_grad_norm_direct")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
