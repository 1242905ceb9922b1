"""GPT-2's logits stay split by vocabulary though parallel_output is off."""

from verdict import conclude, raises

from colossalai_hybrid_training import boost, tiny_model, train_step
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    boosted = boost(tiny_model("gpt2"), tp_size=2, parallel_output=False)
    return raises(
        lambda: train_step(boosted),
        "Target .* is out of bounds|is invalid for input of size|Expected input batch_size",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
