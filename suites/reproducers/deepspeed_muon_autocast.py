"""ZeRO under fp16 autocast divides Muon's step by the loss scale."""

from verdict import conclude

import torch

from deepspeed_on_cpu import FP16_AUTOCAST, differs, muon_step, run


def bug_shows(rank: int) -> bool:
    gradients = [torch.eye(4) / 64]  # which fits fp16 under the first scale
    expected = muon_step(gradients, stage=2).norm().item()
    actual = muon_step(gradients, stage=2, torch_autocast=FP16_AUTOCAST).norm().item()
    return differs("size of the step", expected, actual)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
