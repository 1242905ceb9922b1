"""Booster's fp16 resumes from the initial loss scale, not from the one that it had reached."""

import tempfile

from verdict import conclude

import torch

from colossalai_on_cpu import run
from colossalai_torch_plugins_setup import ddp_in_fp16


def bug_shows(rank: int, world_size: int) -> bool:
    booster, model, trained = ddp_in_fp16()
    trained.backward(sum(weight.sum() for weight in model.parameters()) * torch.inf)
    trained.step()  # overflows, which halves the scale
    _, _, resumed = ddp_in_fp16()
    with tempfile.TemporaryDirectory() as folder:
        booster.save_optimizer(trained, f"{folder}/optimizer.pt")
        booster.load_optimizer(resumed, f"{folder}/optimizer.pt")
    expected, actual = trained.scaler.get_scale(), resumed.scaler.get_scale()
    print(f"loss scale after loading: expected {expected}, got {actual}")
    return actual != expected


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
