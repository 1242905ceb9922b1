"""Legacy ZeRO's clip_grad_norm raises an AttributeError."""

from verdict import conclude, raises

from colossalai_legacy_setup import build, one_weight
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    model, optimizer = build(one_weight)
    return raises(
        lambda: optimizer.clip_grad_norm(model, 1.0),
        "'super' object has no attribute 'clip_grad_norm'",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
