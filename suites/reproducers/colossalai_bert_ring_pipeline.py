"""In a pipeline, BERT's fallback from the ring mode never splits the sequence."""

from verdict import conclude, raises

from colossalai_hybrid_training import boost, sequence_parallel, tiny_model, train_step
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    options = {"pp_size": 2, "num_microbatches": 2, **sequence_parallel("ring")}
    return raises(
        lambda: train_step(boost(tiny_model("bert"), **options), micro_batches=2),
        "must match the size of tensor b",
        inside="bert_model_forward",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=4))
