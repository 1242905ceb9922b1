"""In 16 bits, buffers are cast along with the weights."""

from verdict import conclude

from deepspeed_on_cpu import engine_for, run
from rotary_buffer import Rotary, angle_is_wrong


def bug_shows(rank: int) -> bool:
    engine = engine_for(Rotary(), bf16={"enabled": True}, zero_optimization={"stage": 2})
    return angle_is_wrong(engine.module)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
