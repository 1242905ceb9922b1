"""Under the strategy optim, Megatron-FSDP does not reduce between its optimizer's instances."""

from pathlib import Path

from verdict import conclude

from megatron_training import Training, differs, fsdp, run


def bug_shows(folder: Path) -> bool:
    apart = Training(fsdp("optim", num_distributed_optimizer_instances=2)).step()
    return differs("the gradient's norm", apart, Training().step())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
