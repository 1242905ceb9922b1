"""On the CPU, stages 1 and 2 cannot gather their weights after a step."""

from verdict import conclude, raises

from deepspeed_on_cpu import engine_for, layer, run, train_step


def bug_shows(rank: int) -> bool:
    engine = engine_for(layer(), zero_optimization={"stage": 1})
    return raises(lambda: train_step(engine), "is a view and is being modified inplace")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
