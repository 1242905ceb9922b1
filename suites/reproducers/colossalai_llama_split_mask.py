"""Under sequence parallelism, Llama's later pipeline stages build a mask that is too short."""

from verdict import conclude, raises

from colossalai_hybrid_training import boost, sequence_parallel, tiny_model, train_step
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    options = {"pp_size": 2, "num_microbatches": 2, **sequence_parallel("split_gather")}
    return raises(
        lambda: train_step(boost(tiny_model("llama"), **options), micro_batches=2),
        "must match the size of tensor b",
        inside="_update_causal_mask",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=4))
