import pytest
import torch
from tinyshard.zero import Zero1

import harness


class Zero1Engine(harness.OptimizerEngine):
    """Also for: shardcheck check gpt2 --engine tests/test_zero.py:Zero1Engine"""

    def build(self, model, optimizer_class, **settings):
        return Zero1(model.parameters(), optimizer_class, **settings)


@pytest.mark.dist
def test_it_trains_as_ddp_does():
    harness.check("simple_net", Zero1Engine, accumulate=2)


def new_model(dtype, device):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(15, 31), torch.nn.Tanh(), torch.nn.Linear(31, 7))
    return model.to(device, dtype)


def trained(model, optimizer, batch):
    model(batch).square().mean().backward()
    optimizer.step()
    return model.state_dict()


@pytest.mark.dist(world_size=2)
def test_one_step(dist_env):
    torch.manual_seed(1)
    batches = torch.randn(dist_env.world_size, 8, 15).to(dist_env.device)

    def reference(dtype):
        model = new_model(dtype, dist_env.device)
        return trained(model, torch.optim.SGD(model.parameters(), lr=0.1), batches.to(dtype))

    model = new_model(torch.float32, dist_env.device)
    optimizer = Zero1(model.parameters(), torch.optim.SGD, lr=0.1)
    harness.assert_agrees(trained(model, optimizer, batches[dist_env.rank]), reference)
