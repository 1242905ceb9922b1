"""Under Megatron-FSDP's strategy no_shard, each replica adds to the gradient's norm."""

from pathlib import Path

from verdict import conclude

from megatron_training import Training, differs, fsdp, run


def bug_shows(folder: Path) -> bool:
    ddp = fsdp("no_shard", overlap_grad_reduce=True, overlap_param_gather=True)
    return differs("the gradient's norm", Training(ddp).step(), Training().step())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
