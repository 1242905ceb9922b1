"""Stage 2 steps with the gradient of the last micro-batch alone."""

from verdict import conclude

from deepspeed_on_cpu import engine_for, layer, mean_of_3_and_1_differs, run


def bug_shows(rank: int) -> bool:
    engine = engine_for(layer(), gradient_accumulation_steps=2, zero_optimization={"stage": 2})
    return mean_of_3_and_1_differs(engine)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
