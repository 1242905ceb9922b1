"""The hybrid plugin resumes from its initial loss scale, not from the one that it had reached."""

from verdict import conclude

from colossalai_hybrid_training import boost, tiny_model, train_step
from colossalai_on_cpu import resume, run


def bug_shows(rank: int, world_size: int) -> bool:
    trained, fresh = (
        boost(tiny_model("llama"), precision="fp16", initial_scale=4, growth_interval=1)
        for _ in range(2)
    )
    train_step(trained)
    resume(trained, fresh)
    expected, actual = (
        float(each.optimizer.mixed_precision.loss_scale) for each in (trained, fresh)
    )
    print(f"loss scale after loading: expected {expected}, actual {actual}")
    return actual != expected


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
