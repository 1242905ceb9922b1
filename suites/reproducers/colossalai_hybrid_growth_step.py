"""In fp16, the hybrid plugin's step that grows the loss scale uses half the gradient."""

from verdict import conclude

from colossalai_hybrid_training import step_is_wrong
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    return step_is_wrong(
        "llama", "lm_head.weight", precision="fp16", initial_scale=1024, growth_interval=1
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
