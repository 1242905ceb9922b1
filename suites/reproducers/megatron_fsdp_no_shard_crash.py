"""Megatron-FSDP's strategy no_shard gathers weights that it never sharded."""

from pathlib import Path

from verdict import conclude, raises

from megatron_training import Training, fsdp, run


def bug_shows(folder: Path) -> bool:
    return raises(
        Training(fsdp("no_shard")).step, "'NoneType' object has no attribute 'fetch_bucket'"
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
