import dataclasses

import pytest
import torch

from harness.judge.holders import Holders
from harness.judge.slices import Region
from harness.judge.snapshot import Snapshot
from harness.judge.tensors import distance
from harness.judge.update import UpdateRule, moment_keys, recover, update_figures
from harness.workload.optimizer import TORCH_OPTIMIZERS, OptimizerPlan


def snapshot(weight, optimizer):
    state = optimizer.state[weight]
    zeros = torch.zeros_like(weight)
    moments = {key: {"w": state.get(key, zeros).clone()} for key in moment_keys(type(optimizer))}
    steps = {"w": torch.tensor(float(state.get("step", 0)))} if len(moments) > 1 else {}
    holders = Holders(0, [{"w": Region.whole(weight.shape)}])
    return Snapshot(
        holders=holders, masters={"w": weight.detach().clone()}, moments=moments, steps=steps
    )


def steps_of(kind, dtype=torch.float32, **wrong_settings):
    """Yields real steps of torch's optimizer, as the judge would see them."""
    draw = torch.Generator().manual_seed(0)
    coarse = dtype != torch.float32
    plan = OptimizerPlan(kind, 2**-5, 2**-7 if coarse else 2**-27, False, frozenset())
    weight = (torch.randn(50, generator=draw) / 4).to(dtype).requires_grad_()
    optimizer = TORCH_OPTIMIZERS[kind]([weight], **plan.defaults | wrong_settings)
    rule = UpdateRule(TORCH_OPTIMIZERS[kind], {"w": plan.settings("w")}, dtype, dtype)
    for size in (1.0, 1e-3, 1e-2):
        before = snapshot(weight, optimizer)
        weight.grad = (size * torch.randn(50, generator=draw)).to(dtype)
        optimizer.step()
        yield weight.grad, before, snapshot(weight, optimizer), rule


def failures(gradient, before, after, rule):
    figures = update_figures({"w": gradient}, before, after, rule)
    return {f.quantity: str(f.cause or "") for f in figures if not f.error <= f.allowance}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", TORCH_OPTIMIZERS)
def test_a_true_step_gives_back_its_gradient_and_replays(kind, dtype):
    for gradient, before, after, rule in steps_of(kind, dtype):
        recovered, rounding = recover("w", before, after, rule)
        assert distance(recovered, gradient) <= rounding
        assert failures(gradient, before, after, rule) == {}
        assert failures(recovered, before, after, rule) == {}


@pytest.mark.parametrize(
    ("settings", "quantity", "cause"),
    [
        ({"weight_decay": 0.0}, "update", "weight decay was lost"),
        ({"lr": 2**-4}, "update", "2x the step"),
        ({"betas": (0.75, 0.999)}, "second moment", ""),
        ({"betas": (0.9, 0.9375)}, "first moment", "momentum"),
        ({"eps": 1e-3}, "update", ""),
    ],
)
def test_another_hyperparameter_shows(settings, quantity, cause):
    gradient, before, after, rule = next(steps_of("adamw", **settings))
    assert cause in failures(gradient, before, after, rule)[quantity]


def test_masters_that_passed_through_bf16_show():
    gradient, before, after, rule = next(steps_of("adamw"))
    after = dataclasses.replace(after, masters={"w": after.masters["w"].bfloat16().float()})
    assert "lower precision" in failures(gradient, before, after, rule)["update"]
