"""The hybrid plugin resumes from master weights that were rounded to half precision."""

from verdict import conclude

from colossalai_hybrid_training import boost, tiny_model, train_step
from colossalai_on_cpu import resume, run


def bug_shows(rank: int, world_size: int) -> bool:
    trained, fresh = (boost(tiny_model("llama"), precision="bf16") for _ in range(2))
    train_step(trained)
    resume(trained, fresh)
    saved, loaded = (each.optimizer.param_groups[0]["params"][-1] for each in (trained, fresh))
    error = (loaded - saved).abs().max().item()
    rounded = loaded.equal(saved.bfloat16().float())
    print(f"masters after loading: expected an error of 0, actual {error:.3g}; rounded: {rounded}")
    return error != 0


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
