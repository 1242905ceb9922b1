"""Gemini resumes with the initial loss scale, not the one that it had reached."""

import math

from verdict import conclude

from colossalai_on_cpu import run
from gemini_on_cpu import backward, boost, ones


def bug_shows(rank: int, world_size: int) -> bool:
    model, optimizer = boost(ones(), precision="fp16", initial_scale=64, hysteresis=1)
    backward(model, optimizer, gradient=math.inf)
    optimizer.step()
    backward(model, optimizer)
    optimizer.step()
    _, resumed = boost(ones(), precision="fp16", initial_scale=64, hysteresis=1)
    resumed.load_state_dict(optimizer.state_dict())
    expected, actual = (each.mix_precision_mixin.loss_scale for each in (optimizer, resumed))
    print(f"loss scale after loading: expected {expected:g}, got {actual:g}")
    return actual != expected


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
