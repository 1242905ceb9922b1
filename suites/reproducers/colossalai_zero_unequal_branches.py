"""ZeRO hangs when one rank has used more parameters than another."""

from verdict import conclude

from torch import Tensor, nn

from colossalai_on_cpu import run
from colossalai_zero_setup import boost, input_of, ones
from launching import hangs


class Branches(nn.ModuleList):
    def forward(self, branch: int) -> Tensor:
        return self[branch](input_of(self)).sum()


def bug_shows(rank: int, world_size: int) -> bool:
    branches = Branches([ones(), ones()])
    # Each weight is then gathered on its own, so the ranks differ in the number of their
    # collectives. If they differ in the size of one, gloo aborts instead.
    _, model, optimizer = boost(branches, precision="fp32", reduce_bucket_size_in_m=0)

    def train_step() -> None:
        # Rank 0 takes the first branch twice, and rank 1 each branch once.
        for branch in (0, rank):
            optimizer.backward(model(branch))
        optimizer.step()

    return hangs(train_step, inside="all_gather_into_flat_tensor_nd")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
