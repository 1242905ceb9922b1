"""What real models bring: other batches and outputs, dropout, fp32-only code, noise, and size."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, dropout

from benchmarks import planted_faults as faults
from harness import check
from harness.case import UsageError
from harness.engines.torch.drivers.ddp import DDP
from harness.judge.verdict import CannotJudge, Outcome
from harness.run.api import make_case
from harness.run.runner import run_case


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.spare = nn.Linear(5, 7), nn.Linear(7, 3), nn.Linear(7, 2)

    def hidden(self, x):
        return self.first(x).relu()

    def forward(self, x):
        return self.last(self.hidden(x))


def components(model, batch=lambda x, y: (x, y), criterion=cross_entropy):
    batches = [batch(torch.randn(4, 5), torch.randint(3, (4,))) for _ in range(32)]
    return model, batches, batches, torch.optim.AdamW, criterion


def dict_with_its_own_loss():
    class Model(Net):
        def forward(self, x, labels):
            return {"loss": cross_entropy(super().forward(x), labels), "note": "text"}

    return components(Model, lambda x, y: {"x": x, "labels": y, "ids": list("abcd")}, None)


def dict_as_one_argument():
    class Model(Net):
        def forward(self, batch):
            return super().forward(batch["features"])

    return components(Model, lambda x, y: ({"features": x}, y))


def several_inputs():
    class Model(Net):
        def forward(self, x, shift):
            return super().forward(x + shift)

    return components(Model, lambda x, y: (x, x.flip(0).double(), y))


def an_output_that_the_loss_ignores():
    class Model(Net):
        def forward(self, x):
            return self.last(self.hidden(x)), {"spare": self.spare(self.hidden(x))}

    return components(Model, criterion=lambda output, y: cross_entropy(output[0], y))


def functional_dropout():
    class Model(Net):
        def hidden(self, x):
            hidden = dropout(super().hidden(x), 0.5)[None]
            return nn.functional.scaled_dot_product_attention(*[hidden] * 3, dropout_p=0.5)[0]

    return components(Model)


def fp32_only():
    class Model(Net):
        def hidden(self, x):
            return super().hidden(x.float())

    return components(Model)


def in_bf16():
    return components(lambda: Net().bfloat16())


def rarely_random():
    class Model(Net):
        def hidden(self, x):
            return super().hidden(x) * (random.random() > 0.03)

    return components(Model)


def random_in_backward():
    class Model(Net):
        def hidden(self, x):
            hidden = super().hidden(x)
            if hidden.requires_grad:
                hidden.register_hook(lambda g: g * (1 + 1e-3 * torch.randn_like(g)))
            return hidden

    return components(Model)


def carries_its_hidden_state():
    class Model(Net):
        carried = 0

        def hidden(self, x):
            hidden = super().hidden(x) + self.carried / 2
            self.carried = hidden.detach()
            return hidden

    return components(Model)


def with_a_teacher():
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.teacher = copy.deepcopy(self.first).requires_grad_(False)

        def hidden(self, x):
            self.teacher.weight.data.lerp_(self.first.weight.data, 0.01)
            return super().hidden(x) + self.teacher(x)

    return components(Model)


def attention():
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.attend = nn.MultiheadAttention(7, 1)

        def hidden(self, x):
            return self.attend(*[super().hidden(x)] * 3)[0].clone()

    return components(Model)


def batch_norm():
    return components(lambda: nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)))


def one_batch_over_and_over():
    return components(Net, lambda x, y: (torch.ones(4, 5), torch.arange(4) % 3))


def built_once():
    model = Net()
    return components(lambda: model)


def wrong_shapes():
    return components(lambda: nn.Linear(6, 3))


def heavy():
    def build():
        return nn.Sequential(
            nn.Linear(5, 4099), nn.Tanh(), nn.Linear(4099, 4099), nn.Linear(4099, 3)
        )

    return components(build)


def huge():
    return components(lambda: nn.Sequential(*(nn.Linear(10**6, 10**6) for _ in range(3))))


def large_by_many_layers():
    return components(lambda: nn.Sequential(*(nn.Linear(2000, 2000) for _ in range(10_000))))


def named(function):
    return f"{__file__}:{function.__name__}"


@pytest.mark.parametrize(
    ("model", "note"),
    [
        (dict_with_its_own_loss, ""),
        (dict_as_one_argument, ""),
        (several_inputs, ""),
        (an_output_that_the_loss_ignores, ""),
        (functional_dropout, "dropout was turned off"),
        (fp32_only, "does not run in float64"),
        (in_bf16, "cast to fp32"),
        (carries_its_hidden_state, "no evaluation pass"),
    ],
)
def test_it_agrees_under_a_sound_engine_and_a_small_fault_still_shows(model, note):
    assert note in str(check(named(model), "fsdp2", accumulate=2))
    result = run_case(make_case(named(model), "fsdp2", {}), faults.ScalesSlightlyWrong)
    assert result.verdict.outcome is Outcome.DIVERGES


def test_a_model_that_cannot_take_the_precision_is_not_the_engines_fault():
    with pytest.raises(CannotJudge, match="casts break the model: with its weights and inputs in"):
        check(named(fp32_only), "fsdp2", precision="bf16")


@pytest.mark.parametrize("model", [rarely_random, random_in_backward])
def test_hidden_noise_is_reported_as_the_models(model):
    with pytest.raises(CannotJudge, match="differs from itself"):
        check(named(model), "ddp")


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        (with_a_teacher, {}, "changes teacher.weight in its own forward pass"),
        (carries_its_hidden_state, {"check": "checkpoint"}, "keeps state from pass to pass"),
        (carries_its_hidden_state, {"options": {"parallelism": "tp"}}, "keeps state"),
    ],
)
def test_what_a_model_does_to_itself_is_not_blamed_on_the_engine(model, settings, cause):
    with pytest.raises(CannotJudge, match=cause):
        check(named(model), "fsdp2", **settings)


@pytest.mark.parametrize("options", [{"wrap": "layers"}, {"parallelism": "tp"}])
def test_a_layer_that_its_parent_never_calls_stays_with_it(options):
    assert check(named(attention), "fsdp2", options=options).verdict.outcome is Outcome.AGREES


def test_batch_norm_gets_the_buffers_that_deepspeed_needs_in_16_bits_if_asked():
    def options(**settings):
        return make_case(named(batch_norm), "deepspeed", {}, **settings).options

    assert options(precision="bf16", mend=True)["buffer_dtype"]
    assert "buffer_dtype" not in options(precision="bf16") | options(mend=True)


@pytest.mark.parametrize(
    ("model", "cause"), [(built_once, "a new model"), (one_batch_over_and_over, "that differ")]
)
def test_what_would_leave_a_fault_unseen_is_refused(model, cause):
    with pytest.raises(UsageError, match=cause):
        check(named(model), "ddp")


def test_a_model_that_does_not_train_says_so():
    with pytest.raises(CannotJudge, match=r"does not train in plain torch.*shapes"):
        check(named(wrong_shapes), "ddp")


@pytest.mark.parametrize(
    ("model", "size"), [(huge, "3,000,003,000,000"), (large_by_many_layers, "40,020,000,000")]
)
def test_a_model_too_large_is_refused_with_the_estimate(model, size):
    with pytest.raises(CannotJudge, match=rf"{size} parameters.* about [\d,.]+ GiB"):
        check(named(model), "ddp")


class SpoilsTheEndOfTheLargestTensor(DDP):
    def step(self, micro_batches):
        weight = self.job.model[2].weight
        weight.register_hook(lambda gradient: gradient.index_fill(1, torch.tensor(4098), 0))
        super().step(micro_batches)
        weight.data[-1, -1] += 1e-2


def test_a_heavy_model_is_judged_in_pieces_that_miss_no_element():
    case = make_case(named(heavy), "ddp", {}, steps=1)
    findings = run_case(case, SpoilsTheEndOfTheLargestTensor).verdict.findings
    wrong = [(finding.quantity, finding.tensors) for finding in findings]
    assert wrong == [("gradient", ("2.weight",)), ("update", ("2.weight",))]


@pytest.mark.parametrize(
    ("engine", "settings"),
    [
        ("fsdp2", {"precision": "bf16", "world_size": 3, "accumulate": 2, "clip": 1.0, "steps": 2}),
        ("fsdp", {"check": "checkpoint", "optimizer": "sgd"}),
    ],
)
def test_a_heavy_model_agrees_with_references_that_take_turns(engine, settings):
    assert "without DDP's buckets" in str(check(named(heavy), engine, **settings))
