"""The ZeRO plugin casts buffers with the weights, as Gemini and the hybrid plugin do."""

from verdict import conclude

from colossalai_on_cpu import run
from colossalai_zero_setup import boost
from rotary_buffer import Rotary, angle_is_wrong


def bug_shows(rank: int, world_size: int) -> bool:
    return angle_is_wrong(boost(Rotary(), precision="bf16").model)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
