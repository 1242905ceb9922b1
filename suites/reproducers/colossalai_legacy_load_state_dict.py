"""After ZeroInitContext, no module in the process can load a state dict."""

from verdict import conclude, raises

from torch import nn

from colossalai_legacy_setup import build, one_weight
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    build(one_weight)
    bystander = nn.Linear(1, 1)
    return raises(
        lambda: bystander.load_state_dict(bystander.state_dict()),
        "TypeError: .*positional argument",
        inside="load_state_dict",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
