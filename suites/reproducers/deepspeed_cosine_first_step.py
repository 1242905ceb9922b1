"""WarmupCosineLR takes its first step at a rate of zero, whatever warmup_min_ratio says."""

from verdict import conclude

from deepspeed_on_cpu import differs, engine_for, layer, run, train_step


def bug_shows(rank: int) -> bool:
    model = layer()
    settings = {"total_num_steps": 100, "warmup_num_steps": 10, "warmup_min_ratio": 0.25}
    train_step(engine_for(model, scheduler={"type": "WarmupCosineLR", "params": settings}))
    return differs("first step", 0.25, 1 - model.weight[0, 0].item())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
