"""Legacy ZeRO's first step after load_state_dict brings back the weights from before it."""

from verdict import conclude

import torch

from colossalai_legacy_setup import build, one_weight
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    model, optimizer = build(one_weight)
    model.load_state_dict({"weight": torch.full((1, 1), 5.0)})
    optimizer.step()  # with no gradient, so it must change nothing
    actual = model.state_dict()["weight"].item()
    print(f"weight after loading and an empty step: expected 5.0, got {actual}")
    return actual != 5.0


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
