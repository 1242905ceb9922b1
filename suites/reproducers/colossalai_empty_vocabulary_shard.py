"""The parallel loss fails on a rank whose share of the vocabulary is all padding."""

from verdict import conclude, raises

from colossalai_hybrid_training import boost, tiny_model, train_step
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    return raises(
        lambda: train_step(boost(tiny_model("gpt2", vocabulary=60), tp_size=2)),
        "cannot reshape tensor of 0 elements",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
