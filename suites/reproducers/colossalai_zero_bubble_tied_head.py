"""Under the zero-bubble pipeline, GPT-2 reduces its tied weight with a stage that lacks it."""

from verdict import conclude, raises

from colossalai_hybrid_training import boost, tiny_model, train_step, zero_bubble
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    boosted = boost(tiny_model("gpt2"), **zero_bubble(2))
    return raises(
        lambda: train_step(boosted, micro_batches=2),
        "Expected parameter `tensor`",
        inside="sync_shared_params",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=4))
