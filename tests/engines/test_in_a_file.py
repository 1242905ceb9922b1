"""Hand-written ZeRO-1s, each sharded in its own way, with no entry point."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import harness
from harness.case import UsageError


class ByParameter(harness.OptimizerEngine):
    def build(self, model, optimizer_class, **settings):
        optimizer = ZeroRedundancyOptimizer(model.parameters(), optimizer_class, **settings)
        return DistributedDataParallel(model), optimizer

    def clip(self, max_norm):
        return torch.nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)


class OwnMomentum:
    """It shards each parameter apart, and holds no torch optimizer."""

    def __init__(self, parameters, divisor, lr, momentum, weight_decay):
        self.parameters, self.divisor = list(parameters), divisor
        self.lr, self.momentum, self.weight_decay = lr, momentum, weight_decay
        self.masters = [self.own(parameter) for parameter in self.parameters]
        self.states = [{} for _ in self.parameters]

    def own(self, tensor):
        flat = torch.nn.functional.pad(tensor.detach().flatten(), (0, tensor.numel() % 2))
        return flat.chunk(2)[dist.get_rank()].float().clone()

    def step(self):
        for parameter, master, state in zip(
            self.parameters, self.masters, self.states, strict=True
        ):
            dist.all_reduce(parameter.grad)
            gradient = self.own(parameter.grad) / self.divisor + self.weight_decay * master
            state["momentum_buffer"] = self.momentum * state.get("momentum_buffer", 0) + gradient
            master -= self.lr * state["momentum_buffer"]
            dist.all_gather(parts := [torch.empty_like(master) for _ in range(2)], master)
            parameter.data.copy_(torch.cat(parts)[: parameter.numel()].view_as(parameter))

    def zero_grad(self):
        for parameter in self.parameters:
            parameter.grad = None


class ByChunk(harness.OptimizerEngine):
    axes = {"divisor": (2, 1)}

    def build(self, model, optimizer_class, **settings):
        return OwnMomentum(model.parameters(), self.options["divisor"], **settings)

    def shards(self, optimizer):
        return zip(optimizer.masters, optimizer.states, strict=True)


class Saving(ByChunk):
    def save(self, directory):
        state = self.model.state_dict(), self.optimizer.masters, self.optimizer.states
        torch.save(state, directory / f"{dist.get_rank()}.pt")

    def load(self, directory):
        weights, *rest = torch.load(directory / f"{dist.get_rank()}.pt")
        self.model.load_state_dict(weights)
        self.optimizer.masters, self.optimizer.states = rest


def test_whole_parameters_dealt_out_under_a_wrapped_model():
    result = harness.check("simple_net", ByParameter, clip=0.1, accumulate=2)
    assert "tests/engines/test_in_a_file.py:ByParameter" in result.command


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_optimizer_with_its_own_arithmetic(precision):
    settings = {"optimizer": "sgd", "precision": precision}
    harness.check("awkward_shapes", ByChunk, **settings)
    with pytest.raises(harness.Divergence, match="summed, not averaged"):
        harness.check("awkward_shapes", ByChunk, options={"divisor": 1}, **settings)


def test_checkpoints_are_optional():
    with pytest.raises(UsageError, match="does not define both `save` and `load`"):
        harness.check("simple_net", ByChunk, optimizer="sgd", check="checkpoint")
    result = harness.check("simple_net", Saving, optimizer="sgd", check="checkpoint")
    assert "checked by resuming from them only" in str(result)


@pytest.mark.parametrize(
    ("engine", "problem"),
    [
        (__file__, "name the engine's class"),
        (f"{__file__}:Absent", "valid ones are: ByParameter, OwnMomentum"),
        (f"{__file__}:OwnMomentum", "is no engine"),
        ("absent.py:Engine", "there is no Python file"),
        (harness.OptimizerEngine, "must define build"),
    ],
)
def test_a_mistake_is_named(engine, problem):
    with pytest.raises(UsageError, match=problem):
        harness.check("simple_net", engine)
