"""Under sequence parallelism, Llama's later pipeline stages build a mask that is too short."""

from colossalai_hybrid_training import boost, fails, sequence_parallel, tiny_model, train_step
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    options = {"pp_size": 2, "num_microbatches": 2, **sequence_parallel("split_gather")}
    return fails(lambda: train_step(boost(tiny_model("llama"), **options), micro_batches=2))


if __name__ == "__main__":
    run(bug_shows, world_size=4)
