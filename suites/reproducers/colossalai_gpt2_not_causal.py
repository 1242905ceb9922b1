"""Under tensor parallelism, GPT-2 with its default attention looks at later tokens."""

from verdict import conclude

from colossalai_hybrid_training import looks_ahead
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    return looks_ahead("gpt2", tp_size=2)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
