"""OneCycle passes over its stair counts."""

from verdict import conclude

from deepspeed_on_cpu import differs, engine_for, layer, run, train_step


def bug_shows(rank: int) -> bool:
    settings = {"cycle_min_lr": 1.0, "cycle_max_lr": 5.0, "cycle_momentum": False}
    settings |= {"cycle_first_step_size": 4, "cycle_first_stair_count": 2}
    engine = engine_for(layer(), scheduler={"type": "OneCycle", "params": settings})
    train_step(engine)
    return differs("rate within the first stair", 1.0, engine.get_lr()[0])


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
