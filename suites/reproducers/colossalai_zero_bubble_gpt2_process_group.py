"""Without tensor parallelism, GPT-2 cannot be boosted for the zero-bubble pipeline."""

from verdict import conclude, raises

from colossalai_hybrid_training import boost, tiny_model, zero_bubble
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    model = tiny_model("gpt2")
    options = zero_bubble(2) | {"tp_size": 1}
    return raises(lambda: boost(model, **options), "unexpected keyword argument 'process_group'")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
