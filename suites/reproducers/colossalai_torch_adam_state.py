"""HybridAdam cannot step after Booster has loaded the state of torch's Adam."""

import tempfile

from verdict import conclude, raises

import torch

from colossalai_on_cpu import run
from gemini_on_cpu import backward, boost, ones


def bug_shows(rank: int, world_size: int) -> bool:
    model, optimizer = boost(ones(), precision="fp16", initial_scale=4)
    with tempfile.TemporaryDirectory() as folder:
        torch.save(torch.optim.Adam(ones().parameters()).state_dict(), f"{folder}/adam.pt")
        optimizer.booster.load_optimizer(optimizer, f"{folder}/adam.pt")
    backward(model, optimizer)
    return raises(optimizer.step, "KeyError: 'bias_correction'")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
