"""Once shardcheck is installed, this needs no conftest: pytest examples"""

from pathlib import Path

import pytest
import torch

import harness

MY_MODEL = f"{Path(__file__).with_name('my_model.py')}:ratings"


@pytest.mark.dist(world_size=[2, 3])
def test_the_mean_over_ranks(dist_env):  # runs on every rank, in a live process group
    value = torch.tensor(float(dist_env.rank), device=dist_env.device)
    torch.distributed.all_reduce(value)
    assert value.item() / dist_env.world_size == (dist_env.world_size - 1) / 2


@pytest.mark.dist
def test_my_model_trains_under_fsdp2_as_under_ddp():
    harness.check(MY_MODEL, "fsdp2", accumulate=2)  # raises harness.Divergence if not
