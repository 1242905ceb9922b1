"""Without warmup_max_lr, WarmupLR ends at 0.001 and not at the optimizer's rate."""

from verdict import conclude

from deepspeed_on_cpu import differs, engine_for, layer, run, train_step


def bug_shows(rank: int) -> bool:
    engine = engine_for(layer(), scheduler={"type": "WarmupLR", "params": {"warmup_num_steps": 2}})
    for _ in range(3):
        train_step(engine)
    return differs("rate after the warm-up", 1.0, engine.get_lr()[0])


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
