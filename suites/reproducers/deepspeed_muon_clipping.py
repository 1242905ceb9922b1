"""With Muon, ZeRO clips the orthogonalized update, though the gradient is below the threshold."""

from verdict import conclude

import torch

from deepspeed_on_cpu import differs, muon_step, run


def bug_shows(rank: int) -> bool:
    gradients = [torch.eye(16) / 64]  # a norm of 1/16
    unclipped, clipped = (
        muon_step(gradients, stage=2, gradient_clipping=limit).norm().item() for limit in (0.0, 1.0)
    )
    return differs("size of the step", unclipped, clipped)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
