"""ZeRO averages the gradients of different parameters when ranks take different branches."""

from verdict import conclude

from torch import Tensor, nn

from colossalai_on_cpu import run
from colossalai_zero_setup import boost, input_of, ones


class Branches(nn.ModuleList):
    def forward(self, branch: int) -> Tensor:
        return self[branch](input_of(self)).sum()


def bug_shows(rank: int, world_size: int) -> bool:
    branches = Branches([ones(), ones()])
    _, model, optimizer = boost(branches, precision="fp32")
    optimizer.backward(model(rank))
    optimizer.step()
    # Each branch has a gradient of one on one rank, and none on the other.
    expected = [0.5] * 4
    actual = [value for weight in branches.parameters() for value in weight.flatten().tolist()]
    print(f"weights on rank {rank}: expected {expected}, got {actual}")
    return actual != expected


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
