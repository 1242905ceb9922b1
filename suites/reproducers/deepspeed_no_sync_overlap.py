"""Stage 1 with overlap_comm reduces inside no_sync, and fails in the next backward pass."""

from verdict import conclude, raises

import torch

from deepspeed_on_cpu import engine_for, layer, run


def bug_shows(rank: int) -> bool:
    engine = engine_for(layer(), zero_optimization={"stage": 1, "overlap_comm": True})

    def accumulate() -> None:
        with engine.no_sync():
            engine.backward(engine(torch.ones(4)).sum())
        engine.backward(engine(torch.ones(4)).sum())

    return raises(accumulate, "has already been reduced")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
