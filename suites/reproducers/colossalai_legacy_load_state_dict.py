"""After ZeroInitContext, no module in the process can load a state dict."""

from colossalai_legacy_setup import build, one_weight
from colossalai_on_cpu import run
from torch import nn


def bug_shows(rank: int, world_size: int) -> bool:
    build(one_weight)
    bystander = nn.Linear(1, 1)
    try:
        bystander.load_state_dict(bystander.state_dict())
    except TypeError as error:
        print(f"expected a plain module to load, got {error!r}")
        return True
    print("expected a plain module to load, and it did")
    return False


if __name__ == "__main__":
    run(bug_shows, world_size=1)
