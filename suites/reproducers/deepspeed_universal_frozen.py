"""A universal checkpoint loses frozen weights."""

from verdict import conclude

from deepspeed_on_cpu import run
from deepspeed_universal_setup import differs_only_with


def bug_shows(rank: int) -> bool:
    return differs_only_with("a frozen layer", frozen=True, round_robin=False)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
