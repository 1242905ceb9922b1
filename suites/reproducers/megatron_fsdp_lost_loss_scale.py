"""Megatron-FSDP's optimizer does not save its loss scale."""

from pathlib import Path

from verdict import conclude

import torch

from megatron_training import Training, differs, fsdp, run


def bug_shows(folder: Path) -> bool:
    trained = Training(fsdp(), torch.float16)
    trained.step()
    trained.optimizer.grad_scaler.update(True)  # as after an overflow
    saved = trained.state("fsdp_dtensor")["optimizer"]
    fresh = Training(fsdp(), torch.float16)
    fresh.optimizer.load_state_dict(saved)
    scales = (each.optimizer.get_loss_scale().item() for each in (fresh, trained))
    return differs("the loss scale", *scales)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
