"""With several optimizer instances, the strategy no_shard makes DTensors that lack a placement."""

from pathlib import Path

from verdict import conclude, raises

from megatron_training import Training, fsdp, run


def bug_shows(folder: Path) -> bool:
    overlapped = {"overlap_grad_reduce": True, "overlap_param_gather": True}
    ddp = fsdp("no_shard", num_distributed_optimizer_instances=2, **overlapped)
    return raises(Training(ddp).step, "The input has placement .*, but no valid strategy")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
