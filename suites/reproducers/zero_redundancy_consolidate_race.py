"""ZeroRedundancyOptimizer's consolidated state may be saved before it has reached the CPU."""

import io

from verdict import conclude

import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

from racing import features, races_in, small_network


def program() -> None:
    model = small_network().cuda()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    model(features()).sum().backward()
    optimizer.step()
    optimizer.consolidate_state_dict()
    if torch.distributed.get_rank() == 0:
        torch.save(optimizer.state_dict(), io.BytesIO())


if __name__ == "__main__":
    conclude(races_in("_recursive_copy_to_device", program))
