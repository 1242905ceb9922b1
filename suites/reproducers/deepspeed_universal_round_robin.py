"""A universal checkpoint scrambles the weights of round_robin_gradients."""

from verdict import conclude

from deepspeed_on_cpu import run
from deepspeed_universal_setup import differs_only_with


def bug_shows(rank: int) -> bool:
    return differs_only_with("round robin", frozen=False, round_robin=True)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
