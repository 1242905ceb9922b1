"""Stage 0 under fp16 autocast does not scale the loss, so small gradients are lost."""

from verdict import conclude

import torch

from deepspeed_on_cpu import FP16_AUTOCAST, differs, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    model = layer()
    engine = engine_for(model, torch_autocast=FP16_AUTOCAST)
    output = engine(torch.ones(4))
    if output.dtype != torch.float16:
        raise RuntimeError("this release has no autocast")
    engine.backward(output.float().sum() * 2**-30)  # which fp16 cannot hold
    gradient = model.weight.grad
    return differs("a gradient is left", True, gradient is not None and bool(gradient.any()))


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
