"""Booster.no_sync refuses a model that was boosted with TorchDDPPlugin in fp16."""

from verdict import conclude, raises

from colossalai_on_cpu import run
from colossalai_torch_plugins_setup import ddp_in_fp16


def bug_shows(rank: int, world_size: int) -> bool:
    booster, model, optimizer = ddp_in_fp16()
    return raises(
        lambda: booster.no_sync(model, optimizer), "Model is not boosted by TorchDDPPlugin"
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
