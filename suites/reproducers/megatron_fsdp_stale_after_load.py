"""After a load, Megatron-FSDP computes with the weights that it had gathered before."""

from pathlib import Path

from verdict import conclude

from megatron_training import Training, differs, fsdp, run


def bug_shows(folder: Path) -> bool:
    training = Training(fsdp())
    start = [shard.to_local().detach().clone() for shard in training.model.parameters()]
    first = training.step()
    for _ in range(3):
        training.step()
    # As a distributed checkpoint loads: into the state dict's own tensors.
    state = training.model.state_dict()
    for shard, saved in zip(training.model.parameters(), start, strict=True):
        shard.to_local().data.copy_(saved)
    training.model.module.load_state_dict(state, strict=False)
    return differs("the gradient's norm at the first weights", training.step(), first)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
