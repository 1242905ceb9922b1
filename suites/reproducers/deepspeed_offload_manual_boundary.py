"""With offload and a boundary that is set by hand, only the last backward pass counts."""

from verdict import conclude

from deepspeed_on_cpu import OFFLOAD, engine_for, layer, mean_of_3_and_1_differs, run


def bug_shows(rank: int) -> bool:
    return mean_of_3_and_1_differs(engine_for(layer(), zero_optimization=OFFLOAD), by_hand=True)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
