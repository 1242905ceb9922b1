"""Without tensor parallelism, a model with a padded vocabulary cannot be saved."""

from verdict import conclude, raises

from colossalai_hybrid_training import boost, save, tiny_model
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    boosted = boost(tiny_model("gpt2", vocabulary=50257))
    return raises(lambda: save(boosted), "has no attribute '_unpad_detach'")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
