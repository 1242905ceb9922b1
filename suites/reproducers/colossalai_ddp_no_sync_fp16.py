"""Booster.no_sync refuses a model that was boosted with TorchDDPPlugin in fp16."""

from colossalai_on_cpu import run
from colossalai_torch_plugins_setup import ddp_in_fp16


def bug_shows(rank: int, world_size: int) -> bool:
    booster, model, optimizer = ddp_in_fp16()
    try:
        booster.no_sync(model, optimizer)
    except AssertionError as error:
        print(f"expected a context manager, got {error!r}")
        return True
    print("expected a context manager, and got one")
    return False


if __name__ == "__main__":
    run(bug_shows, world_size=1)
