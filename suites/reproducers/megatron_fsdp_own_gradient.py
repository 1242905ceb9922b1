"""Where its gradient buffer is whole, Megatron-FSDP adds a rank's own gradient to the reduced."""

from pathlib import Path

from verdict import conclude

from megatron_training import Training, differs, fsdp, run


def bug_shows(folder: Path) -> bool:
    overlapped = Training(fsdp("optim", overlap_grad_reduce=True)).step()
    return differs("the gradient's norm", overlapped, Training().step())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
