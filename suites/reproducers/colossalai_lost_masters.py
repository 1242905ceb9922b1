"""ZeRO resumes from master weights that were rounded to half precision."""

from verdict import conclude

from colossalai_on_cpu import resume, run
from colossalai_zero_setup import boost, ones, train_step


def bug_shows(rank: int, world_size: int) -> bool:
    trained, fresh = (boost(ones(), lr=1e-3, precision="bf16") for _ in range(2))
    train_step(trained.model, trained.optimizer)
    resume(trained, fresh)
    expected, actual = (each.optimizer.parameters[0][0].item() for each in (trained, fresh))
    print(f"master weight after loading: expected {expected:.7f}, got {actual:.7f}")
    return actual != expected


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
