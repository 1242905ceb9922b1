"""Legacy ZeRO rounds Adam's moments to fp16 as it loads them."""

from verdict import conclude

import torch

from colossalai_legacy_setup import build, one_weight
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    _, optimizer = build(one_weight)
    checkpoint, small = optimizer.state_dict(), torch.tensor([1e-8])
    checkpoint["state"][0] = {"step": torch.tensor(1.0), "exp_avg": small, "exp_avg_sq": small}
    optimizer.load_state_dict(checkpoint)
    actual = optimizer.state_dict()["state"][0]["exp_avg_sq"].item()
    print(f"second moment after loading: expected {small.item():.3g}, got {actual:.3g}")
    return actual != small.item()


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
