"""The optimizer cannot be saved once tensor parallelism has padded the vocabulary."""

from verdict import conclude, raises

from colossalai_hybrid_training import boost, save, tiny_model, train_step
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    boosted = boost(tiny_model("gpt2", vocabulary=50257), tp_size=2)
    train_step(boosted)
    return raises(lambda: save(boosted), "isn't evenly distributed among tensor parallel group")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
