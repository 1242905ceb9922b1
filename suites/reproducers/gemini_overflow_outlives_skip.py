"""With gradient accumulation, Gemini skips every step after the first that overflows."""

import math

from verdict import conclude

from colossalai_on_cpu import run
from gemini_on_cpu import backward, boost, ones


def bug_shows(rank: int, world_size: int) -> bool:
    model, optimizer = boost(
        ones(), precision="fp16", enable_gradient_accumulation=True, initial_scale=64, hysteresis=1
    )
    for gradient in (math.inf, 1.0, 1.0, 1.0):
        backward(model, optimizer, gradient)
        optimizer.step()
        optimizer.zero_grad()
    scale = optimizer.mix_precision_mixin.loss_scale
    print(f"loss scale after one overflow and three clean steps: expected 32, got {scale:g}")
    return scale != 32


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
