"""Under the zero-bubble pipeline, BERT's last layers are dealt to the wrong stage."""

from colossalai_hybrid_training import boost, fails, tiny_model, train_step, zero_bubble
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    boosted = boost(tiny_model("bert"), **zero_bubble(2))
    return fails(lambda: train_step(boosted, micro_batches=2))


if __name__ == "__main__":
    run(bug_shows, world_size=4)
