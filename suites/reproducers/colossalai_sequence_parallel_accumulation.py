"""Under sequence parallelism, each backward pass sums the norms' earlier gradients again."""

from verdict import conclude

from colossalai_hybrid_training import sequence_parallel, step_is_wrong
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    options = sequence_parallel("split_gather")
    return step_is_wrong("llama", "model.norm.weight", micro_batches=4, **options)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
