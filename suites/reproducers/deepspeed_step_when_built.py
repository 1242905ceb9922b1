"""Stage 0 in 16 bits steps the optimizer, weight decay included, when the engine is built."""

from verdict import conclude

import torch

from deepspeed_on_cpu import FP16, differs, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    model = layer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.0, weight_decay=0.5)
    engine_for(model, optimizer, fp16=FP16)
    (master,) = optimizer.param_groups[0]["params"]
    return differs("master weight before training", 1.0, master.flatten()[0].item())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
