"""Under sequence parallelism, Llama with its default attention looks at later tokens."""

from verdict import conclude

from colossalai_hybrid_training import looks_ahead, sequence_parallel
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    return looks_ahead("llama", **sequence_parallel("split_gather"))


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
