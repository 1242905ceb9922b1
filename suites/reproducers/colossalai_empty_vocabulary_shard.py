"""The parallel loss fails on a rank whose share of the vocabulary is all padding."""

from colossalai_hybrid_training import boost, fails, tiny_model, train_step
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    return fails(lambda: train_step(boost(tiny_model("gpt2", vocabulary=60), tp_size=2)))


if __name__ == "__main__":
    run(bug_shows, world_size=2)
