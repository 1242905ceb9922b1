"""ZeRO drops the gradient of a parameter that only the passes under no_sync used."""

from verdict import conclude

from torch import Tensor, nn

from colossalai_on_cpu import run
from colossalai_zero_setup import boost, input_of, ones


class Branches(nn.ModuleList):
    def forward(self, branch: int) -> Tensor:
        return self[branch](input_of(self)).sum()


def bug_shows(rank: int, world_size: int) -> bool:
    early, late = ones(), ones()
    booster, model, optimizer = boost(Branches([early, late]), precision="fp32")
    with booster.no_sync(model, optimizer):
        optimizer.backward(model(0))
    optimizer.backward(model(1))
    optimizer.step()
    actual = early.weight[0, 0].item()
    print(f"weight of the branch taken under no_sync: expected 0.0, got {actual}")
    return actual != 0.0


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
