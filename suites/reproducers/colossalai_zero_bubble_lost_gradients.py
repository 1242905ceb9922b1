"""Without apex, the zero-bubble pipeline keeps one micro-batch of a weight's gradient."""

from verdict import conclude

from colossalai_hybrid_training import step_is_wrong, zero_bubble
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    weight = "model.layers.1.mlp.up_proj.weight"
    return step_is_wrong("llama", weight, micro_batches=4, **zero_bubble(4))


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=4))
