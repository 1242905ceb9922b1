"""Legacy ZeRO's clip_grad_norm raises an AttributeError."""

from colossalai_legacy_setup import build, one_weight
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    model, optimizer = build(one_weight)
    try:
        optimizer.clip_grad_norm(model, 1.0)
    except AttributeError as error:
        print(f"expected clipping, got {error!r}")
        return True
    print("expected clipping, and got it")
    return False


if __name__ == "__main__":
    run(bug_shows, world_size=1)
