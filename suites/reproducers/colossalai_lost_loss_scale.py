"""ZeRO resumes from its initial loss scale, not from the one that it had reached."""

from verdict import conclude

from colossalai_on_cpu import resume, run
from colossalai_zero_setup import boost, ones, train_step


def bug_shows(rank: int, world_size: int) -> bool:
    trained, fresh = (boost(ones(), precision="fp16", growth_interval=1) for _ in range(2))
    train_step(trained.model, trained.optimizer)
    resume(trained, fresh)
    expected, actual = (
        each.optimizer.mixed_precision_mixin.loss_scale for each in (trained, fresh)
    )
    print(f"loss scale after loading: expected {expected}, got {actual}")
    return actual != expected


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
