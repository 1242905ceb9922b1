"""A model's own optimizer is replayed on whole tensors, whatever its algorithm."""

import functools
import importlib.util

import pytest
import torch
from torch import nn

from benchmarks import planted_faults as faults
from components_to_test.registry import non_distributed_component_funcs
from harness import Divergence, check
from harness.engines.torch.drivers.ddp import DDP
from harness.judge.verdict import CannotJudge, Outcome
from harness.run.api import make_case
from harness.run.runner import run_case
from harness.workload.muon import RATE_FACTOR, MuonPlan, NewtonSchulz
from harness.workload.optimizer import MOMENTUM, WEIGHT_DECAY
from harness.workload.own_optimizer import identify


def needs(library):
    return pytest.mark.skipif(not importlib.util.find_spec(library), reason=f"needs {library}")


class TrustRatio(torch.optim.Optimizer):
    """As LAMB does, it scales each tensor's step by that tensor's norm. It counts for itself."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in (p for p in group["params"] if p.grad is not None and p.numel()):
                state = self.state[weight]
                state["step"] = state.get("step", 0) + 1
                mean = state.setdefault("mean", torch.zeros_like(weight)).lerp_(weight.grad, 0.25)
                weight -= group["lr"] * weight.norm() / (mean.norm() + 1e-12) * mean


def parts(optimizer, bias=True):
    def build():
        return nn.Sequential(nn.Linear(6, 9, bias), nn.Tanh(), nn.Linear(9, 6, bias))

    batches = [(torch.randn(8, 6), torch.randn(8, 6)) for _ in range(32)]
    return build, batches, batches, optimizer, nn.functional.mse_loss


def adafactor():
    return parts(torch.optim.Adafactor)


def muon():
    return parts(functools.partial(torch.optim.Muon, lr=0.02), bias=False)


def muon_with_biases():
    return parts(torch.optim.Muon)


def trust_ratio():
    return parts(TrustRatio)


def rmsprop():
    return parts(functools.partial(torch.optim.RMSprop, momentum=0.5, centered=True))


def sorted_into_groups():
    def make(parameters):
        groups = [{"params": [p for p in parameters if p.ndim == n], "lr": n / 50} for n in (1, 2)]
        return torch.optim.NAdam(groups)

    return parts(make)


def lbfgs():
    return parts(torch.optim.LBFGS)


def first_layer_only():
    return parts(lambda parameters: torch.optim.Adagrad(list(parameters)[:2]))


def named(function):
    return f"{__file__}:{function.__name__}"


has_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")


@pytest.mark.parametrize(
    ("model", "engine", "settings"),
    [
        (adafactor, "ddp", {}),
        (adafactor, "ddp", {"check": "overflow", "precision": "fp16"}),
        (adafactor, "ddp", {"check": "checkpoint", "resume_world_size": 3, "schedule": True}),
        (adafactor, "zero-redundancy", {"two_groups": True, "clip": 0.1}),
        (trust_ratio, "zero-redundancy", {"check": "checkpoint", "precision": "bf16"}),
        (sorted_into_groups, "ddp", {"check": "checkpoint", "resume": "torch"}),
        (rmsprop, "fsdp", {"precision": "bf16", "schedule": True}),
        (rmsprop, "fsdp2", {"check": "checkpoint", "resume_world_size": 3}),
        pytest.param(muon, "ddp", {}, marks=has_muon),
        pytest.param(muon, "fsdp2", {}, marks=has_muon),
        pytest.param(rmsprop, "deepspeed", {"options": {"stage": 2}}, marks=needs("deepspeed")),
    ],
)
def test_it_agrees_on_whole_tensors_and_wherever_it_steps_element_by_element(
    model, engine, settings
):
    result = check(named(model), engine, **settings)
    assert result.case.optimizer == "own"
    assert "update" in {measure.quantity for measure in result.verdict.measures}


@pytest.mark.parametrize(
    ("model", "engine", "options"),
    [
        pytest.param(adafactor, "deepspeed", {"stage": 2}, marks=needs("deepspeed")),
        pytest.param(trust_ratio, "deepspeed", {"stage": 3}, marks=needs("deepspeed")),
        pytest.param(adafactor, "colossalai-zero", {"stage": 2}, marks=needs("colossalai")),
        (trust_ratio, "fsdp", {}),
    ],
)
def test_one_that_needs_whole_tensors_diverges_on_flat_shards(model, engine, options):
    with pytest.raises(Divergence, match=r"(?s)update at step 1.*optimizer was given flat shards"):
        check(named(model), engine, options=options)


class TakesALongerStep(DDP):
    def step(self, micro_batches):
        self.optimizer.param_groups[0]["lr"] *= 1.01
        return super().step(micro_batches)


class ForgetsItsState(DDP):
    def step(self, micro_batches):
        self.optimizer.state.clear()
        return super().step(micro_batches)


@pytest.mark.parametrize(
    ("fault", "engine", "quantity", "step", "cause"),
    [
        (TakesALongerStep, "ddp", "update", 1, "1.01x the step"),
        (ForgetsItsState, "ddp", "update", 2, ""),
        (faults.SumsInsteadOfAveraging, "fsdp2", "gradient", 1, "summed, not averaged"),
    ],
)
def test_a_fault_shows_under_it(fault, engine, quantity, step, cause):
    finding = run_case(make_case(named(rmsprop), engine, {}), fault).verdict.findings[0]
    assert (finding.quantity, finding.step) == (quantity, step)
    assert cause in finding.cause
    assert "shards" not in finding.cause


class StepsUnseen(DDP):
    """As an engine would whose own kernel steps the weights."""

    def __init__(self, job):
        super().__init__(job)
        self.reader.gradients = lambda optimizer: {}


def test_a_gradient_that_no_optimizer_is_seen_to_get_is_recovered_or_leaves_no_verdict():
    known = run_case(make_case(named(rmsprop), "ddp", {}, optimizer="adam"), StepsUnseen)
    assert known.verdict.outcome is Outcome.AGREES
    assert "recovered from the momentum" in str(known)
    own = run_case(make_case(named(rmsprop), "ddp", {}), StepsUnseen)
    assert own.verdict.outcome is Outcome.CANNOT_JUDGE


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        pytest.param(muon_with_biases, "2D parameters", marks=has_muon),
        (lbfgs, "closure"),
        (first_layer_only, "leaves out 2.weight"),
    ],
)
def test_one_that_fails_in_plain_torch_is_not_the_engines_fault(model, reason):
    with pytest.raises(CannotJudge, match=f"own optimizer in plain torch.*{reason}.*--optimizer"):
        check(named(model), "ddp")


def test_another_takes_its_place_when_asked_for():
    result = check(named(adafactor), "ddp", optimizer="sgd")
    assert "sgd took the place of the model's Adafactor" in str(result)


@pytest.mark.parametrize(
    ("factory", "expected"),
    [
        (lambda parameters: torch.optim.SGD(parameters, lr=0.1), ("sgd", "")),
        (functools.partial(torch.optim.Adam, lr=0.1), ("adam", "")),
        (functools.partial(torch.optim.AdamW, amsgrad=True), ("own", "AdamW with amsgrad")),
        (lambda parameters: torch.optim.RMSprop(parameters), ("own", "RMSprop")),
        (type("Mine", (torch.optim.AdamW,), {}), ("own", "Mine")),
    ],
)
def test_an_optimizer_is_known_by_what_its_factory_makes(factory, expected):
    assert identify(factory) == expected


def test_on_a_torch_without_muon_its_model_says_what_to_install(monkeypatch):
    monkeypatch.delattr(torch.optim, "Muon", raising=False)
    with pytest.raises(ModuleNotFoundError, match="has no Muon") as raised:
        non_distributed_component_funcs.get_callable("muon")()
    assert raised.value.name.startswith("torch")


@has_muon
@pytest.mark.parametrize(("shape", "method"), [((5, 9), "gram"), ((9, 5), "standard")])
def test_the_truth_for_an_engines_muon_steps_as_torchs_does(shape, method):
    start, *gradients = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    exactly = NewtonSchulz(method, torch.float32, torch.float32)
    plan = MuonPlan("adamw", 0.125, 1e-8, False, frozenset(), {"w"}, exactly)
    optimizers = (
        plan.build([("w", ours)]),
        torch.optim.Muon([theirs], RATE_FACTOR * plan.lr, WEIGHT_DECAY, MOMENTUM),
    )
    for gradient in gradients:
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()  # torch's iterates in bf16
