"""It becomes the project's conftest."""

import os
from pathlib import Path

import library  # noqa: F401
import pytest
import ranked_library  # noqa: F401
import torch
import torch.distributed as dist


def pytest_addoption(parser):
    parser.addoption("--width", type=int)


def pytest_configure():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


def pytest_sessionstart():
    dist.init_process_group("nccl")
    dist.barrier()


@pytest.fixture(scope="session", autouse=True)
def farewell():
    yield
    dist.barrier()
    Path(f"farewell-{dist.get_rank()}").touch()


@pytest.fixture
def group():
    """It cannot be pickled."""
    return dist.new_group([0, 1])
