"""Without tensor parallelism, GPT-2 cannot be boosted for the zero-bubble pipeline."""

from colossalai_hybrid_training import boost, fails, tiny_model, zero_bubble
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    model = tiny_model("gpt2")
    options = zero_bubble(2) | {"tp_size": 1}
    return fails(lambda: boost(model, **options))


if __name__ == "__main__":
    run(bug_shows, world_size=2)
