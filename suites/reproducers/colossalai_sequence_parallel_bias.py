"""Under sequence parallelism, a row-parallel bias learns from its rank's tokens only."""

from verdict import conclude

from colossalai_hybrid_training import sequence_parallel, step_is_wrong
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    bias = "transformer.h.0.mlp.c_proj.bias"
    return step_is_wrong("gpt2", bias, **sequence_parallel("split_gather"))


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
