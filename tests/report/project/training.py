"""A user's tests, of which some go wrong."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

import harness
from harness.case import Case


def reduce_gradients(model, factor):
    def reduce(parameter):
        dist.all_reduce(parameter.grad)
        parameter.grad *= factor / dist.get_world_size()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(reduce)


class Sound(harness.OptimizerEngine):
    gradient = rate = 1

    def build(self, model, optimizer_class, **settings):
        reduce_gradients(model, self.gradient)
        return optimizer_class(model.parameters(), **settings | {"lr": settings["lr"] * self.rate})


class Doubling(Sound):
    gradient = 2


class Halving(Sound):
    gradient = 0.5  # which is in the ledger


class Hasty(Halving):
    rate = 3  # which is not


@pytest.mark.dist
def test_a_first():
    assert torch.ones(2).sum() == 2


@pytest.mark.dist
def test_killed():
    if os.environ["ROW"] == "newest":
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.dist
@pytest.mark.parametrize(
    "case",
    [
        Case(model="simple_net", engine=f"training.py:{name}", optimizer="sgd")
        for name in ("Sound", "Doubling", "Halving", "Hasty")
    ],
)
def test_engine(case, run_case):
    run_case(case)


@pytest.mark.dist(world_size=2)
def test_sum():
    total = torch.arange(8.0)
    dist.all_reduce(total, dist.ReduceOp.MAX)
    harness.assert_agrees(total, lambda dtype: 2 * torch.arange(8, dtype=dtype), name="total")


@pytest.mark.dist
@pytest.mark.skip(reason="it needs eight GPUs")
def test_large():
    raise NotImplementedError
