"""With overlap_allgather and extra_dp_size, ZeRO trains on weights that it has half gathered."""

import time

from verdict import conclude

from colossalai_on_cpu import run
from colossalai_zero_setup import boost, input_of, ones, train_step


def bug_shows(rank: int, world_size: int) -> bool:
    layer = ones(features=4)
    _, model, optimizer = boost(layer, precision="fp32", overlap_allgather=True, extra_dp_size=2)
    if rank == 1:
        # A slow rank decides the race: rank 0 passes on its half before rank 1's quarter is in it.
        optimizer.unwrap().register_step_post_hook(lambda *_: time.sleep(1))
    train_step(model, optimizer)
    actual = model(input_of(model)).item()
    print(f"output on rank {rank} after one step: expected 0.0, got {actual}")
    return actual != 0.0


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=4))
