"""ZeRO's optimizer checkpoint is torch's, written in the style of `colossalai.testing`.

It also runs as a script: python suites/test_zero_optimizer_checkpoint.py
"""

import copy
from typing import Any

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from harness import assert_agrees, launch, loose_close, rerun_if_address_is_in_use, seed_all, spawn
from harness.engines.colossalai.standins import cpu_device
from suites.requirements import needs


def assert_same_checkpoint(actual: dict[str, Any], expected: dict[str, Any]) -> None:
    assert actual["param_groups"] == expected["param_groups"]
    assert actual["state"].keys() == expected["state"].keys()
    for index, expected_state in expected["state"].items():
        state = actual["state"][index]
        assert state.keys() == expected_state.keys()
        for key, value in expected_state.items():
            loose_close(state[key].cpu(), value.cpu())


def check_optimizer_checkpoint(rank: int, device: torch.device) -> None:
    from colossalai.zero import LowLevelZeroOptimizer

    seed_all(1453)
    zero_model = nn.Sequential(nn.Linear(12, 24), nn.Linear(24, 12)).to(device)
    first_model = copy.deepcopy(zero_model)
    ddp_model = DistributedDataParallel(copy.deepcopy(zero_model))
    torch_optimizer = torch.optim.Adam(ddp_model.parameters(), lr=1)
    zero_optimizer = LowLevelZeroOptimizer(
        torch.optim.Adam(zero_model.parameters(), lr=1),
        overlap_communication=True,
        initial_scale=1,
        reduce_bucket_size=262144,
    )

    seed_all(1454 + rank)
    batch = torch.rand(4, 12, device=device)
    # A sum, because the second moments of a mean are too small for loose_close to tell apart.
    ddp_model(batch).sum().backward()
    torch_optimizer.step()
    zero_optimizer.backward(zero_model(batch).sum())
    zero_optimizer.step()
    torch_checkpoint = torch_optimizer.state_dict()
    assert_same_checkpoint(zero_optimizer.state_dict(), torch_checkpoint)

    batches = [torch.empty_like(batch) for _ in range(torch.distributed.get_world_size())]
    torch.distributed.all_gather(batches, batch)

    def unsharded_state(dtype: torch.dtype) -> dict[int, Any]:
        model = copy.deepcopy(first_model).to(dtype)
        optimizer = torch.optim.Adam(model.parameters(), lr=1)
        (model(torch.cat(batches).to(dtype)).sum() / len(batches)).backward()
        optimizer.step()
        return optimizer.state_dict()["state"]

    assert_agrees(zero_optimizer.state_dict()["state"], unsharded_state, name="saved state")

    zero_optimizer.optim.state.clear()
    zero_optimizer.load_state_dict(torch_checkpoint)
    assert_same_checkpoint(zero_optimizer.state_dict(), torch_checkpoint)


def run_dist(rank: int, world_size: int, port: int) -> None:
    device = launch(rank, world_size, port).device
    cpu_device.install_accelerator(device)
    check_optimizer_checkpoint(rank, device)


@needs("colossalai")
@pytest.mark.dist
@rerun_if_address_is_in_use()
def test_zero_optimizer_checkpoint() -> None:
    spawn(run_dist, 2)


if __name__ == "__main__":
    test_zero_optimizer_checkpoint()
