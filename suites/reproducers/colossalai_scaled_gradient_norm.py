"""In fp16, ZeRO's get_grad_norm is the norm times the loss scale."""

from verdict import conclude

from colossalai_on_cpu import run
from colossalai_zero_setup import boost, ones, train_step


def bug_shows(rank: int, world_size: int) -> bool:
    _, model, optimizer = boost(ones(features=4), precision="fp16", initial_scale=1024)
    train_step(model, optimizer)
    print(f"norm of four ones: expected 2.0, got {optimizer.get_grad_norm()}")
    return optimizer.get_grad_norm() != 2.0


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
