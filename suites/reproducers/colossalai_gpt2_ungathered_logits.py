"""GPT-2's logits stay split by vocabulary though parallel_output is off."""

from colossalai_hybrid_training import boost, fails, tiny_model, train_step
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    boosted = boost(tiny_model("gpt2"), tp_size=2, parallel_output=False)
    return fails(lambda: train_step(boosted))


if __name__ == "__main__":
    run(bug_shows, world_size=2)
