"""On a GPU, HybridAdam corrects every weight's bias by the last one's step count. Needs a GPU."""

from verdict import conclude

import torch

from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    from colossalai.nn.optimizer import HybridAdam

    moved = []
    for kind in (torch.optim.Adam, HybridAdam):
        late, early = (torch.zeros(1, device="cuda", requires_grad=True) for _ in range(2))
        optimizer = kind([late, early], lr=1.0)
        early.grad = torch.ones_like(early)
        optimizer.step()
        late.grad = torch.ones_like(late)
        optimizer.step()
        moved.append(late.item())
    print(f"a weight after its first step: expected {moved[0]:.3g}, got {moved[1]:.3g}")
    return abs(moved[0] - moved[1]) > 1e-3


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
