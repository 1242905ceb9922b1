"""In fp16, the zero-bubble pipeline divides by a loss scale that it never multiplied by."""

from verdict import conclude

from colossalai_hybrid_training import step_is_wrong, zero_bubble
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    options = {"precision": "fp16", "initial_scale": 4, **zero_bubble(2)}
    return step_is_wrong("llama", "lm_head.weight", micro_batches=2, **options)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=4))
