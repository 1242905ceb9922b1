"""Stage 0 in bf16 never clears its gradients."""

from verdict import conclude

import torch

from deepspeed_on_cpu import differs, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    model = layer()
    engine = engine_for(model, bf16={"enabled": True})
    for _ in range(2):
        engine.backward(engine(torch.ones(4).bfloat16()).sum())
        engine.step()
    left = 0.0 if model.weight.grad is None else model.weight.grad[0, 0].item()
    return differs("gradient left after two steps", 0.0, left)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
